"""Preprocesses images and extracts an encoder's features."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import torch
from torch import Tensor, nn

from tilefuse.data import Images, ordered_batches
from tilefuse.evaluation.splits import random_indices
from tilefuse.utils.checks import check_integer
from tilefuse.utils.private_apis import BATCH_NORM
from tilefuse.views import MEAN, STD, center_view

_CALIBRATION_IMAGES = 256


@dataclass(frozen=True)
class Preprocessing:
    """An encoder's input transform: centre-crop the fraction `crop`, resize to `size`, and normalise."""

    size: int
    crop: float
    interpolation: str
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    @classmethod
    def from_encoder(cls, encoder: nn.Module, size: int | None = None) -> "Preprocessing":
        """Reads timm's `pretrained_cfg`. A module without one needs `size`."""
        config = getattr(encoder, "pretrained_cfg", {})
        if size is None and "input_size" not in config:
            raise ValueError("the encoder has no pretrained_cfg to give its input's size; pass image_size")
        if size is not None:
            check_integer("image_size", size, least=1)
        return cls(
            config["input_size"][-1] if size is None else size,
            min(config.get("crop_pct") or 1.0, 1.0),
            "bilinear" if config.get("interpolation") == "bilinear" else "bicubic",
            config.get("mean", MEAN),
            config.get("std", STD),
        )

    def side(self, images: Images) -> int:
        """The side at which files are decoded: `size / crop`, times 1.5 unless the images are square.

        The factor keeps full resolution in the crop of a 3:2 photograph. Square files of the encoder's size
        are then not resampled, and score exactly as arrays do.
        """
        shuffled = images.subset(random_indices(len(images), len(images), seed=0))
        sizes = (sizes for _, sizes, _ in ordered_batches(shuffled, 16, side=8, workers=0) if len(sizes))
        square = all(torch.equal(*first.unbind(1)) for first in itertools.islice(sizes, 1))
        return int((1 if square else 1.5) * self.size / self.crop)

    def batches(
        self, images: Images, batch_size: int, device: torch.device
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """One pass over the readable images: the encoder's inputs, and their indices."""
        for pixels, sizes, indices in ordered_batches(images, batch_size, side=self.side(images)):
            if len(indices):
                yield center_view(pixels.to(device), sizes, **asdict(self)), indices

    def calibration_batch(self, images: Images, seed: int, device: torch.device) -> Tensor:
        """One batch of random preprocessed images, large enough for `calibrate`."""
        chosen = images.subset(random_indices(len(images), _CALIBRATION_IMAGES, seed))
        return torch.cat([inputs for inputs, _ in self.batches(chosen, 128, device)])


@torch.no_grad()
def features(
    encoder: nn.Module, images: Images, *, batch_size: int = 128, image_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Extracts an encoder's features for every readable image, in order.

    The encoder runs on its own device, in eval mode, and its training mode is restored afterwards. Its timm
    `pretrained_cfg` sets the input size, crop and normalisation. Without one, ImageNet's mean and std apply.

    Args:
        encoder: A module that maps (B, 3, S, S) to (B, D).
        images: N images, from `tilefuse.data.open_data`.
        batch_size: The number of images per forward pass.
        image_size: S. Overrides `pretrained_cfg`, and is required without it.

    Returns:
        The float32 features (M, D) of the M <= N readable images, and their indices in `images` (M,).
        Both are on the CPU.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from tilefuse.data import open_data
        >>> from tilefuse.evaluation import features
        >>> encoder = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 16))
        >>> images = open_data(torch.rand(5, 3, 8, 8)).train
        >>> embeddings, indices = features(encoder, images, image_size=8)
        >>> embeddings.shape, indices
        (torch.Size([5, 16]), tensor([0, 1, 2, 3, 4]))
    """
    weight = next(encoder.parameters(), torch.empty(0))
    embeddings, count = torch.empty(0, 0), 0
    read_indices: list[Tensor] = []
    modes = {module: module.training for module in encoder.modules()}
    encoder.eval()
    try:
        for inputs, indices in Preprocessing.from_encoder(encoder, image_size).batches(
            images, batch_size, weight.device
        ):
            output = encoder(inputs.to(weight.dtype))
            _check(output, len(inputs))
            if not read_indices:  # preallocate: concatenating at the end would double the memory
                embeddings = torch.empty(len(images), output.shape[1])
            embeddings[count : count + len(output)] = output
            count += len(output)
            read_indices.append(indices)
    finally:
        for module, training in modes.items():
            module.training = training
    if not read_indices:
        raise ValueError(f"none of the {len(images)} images can be read")
    return embeddings[:count], torch.cat(read_indices)


@torch.no_grad()
def feature_width(encoder: nn.Module, size: int, device: torch.device) -> int:
    """Finds D by a forward pass on noise, which also catches a broken encoder early."""
    noise = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    with explain_input_errors(f"RGB images of {size} pixels"):
        output = encoder.eval()(noise.to(device))
    _check(output, len(noise))
    return output.shape[1]


@contextlib.contextmanager
def explain_input_errors(inputs: str) -> Iterator[None]:
    """Re-raises an encoder's error as a ValueError that says which `inputs` it could not take."""
    try:
        yield
    except (AssertionError, RuntimeError, TypeError) as error:
        raise ValueError(f"the encoder cannot take {inputs}: {' '.join(str(error).split())}") from error


def _check(output: object, batch: int) -> None:
    if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != batch:
        got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(f"the encoder must return features (B, D); for {batch} images it returned {got}")
    if not output.isfinite().all():
        raise ValueError("the encoder's features hold NaN or infinity, as after a training that diverged")


@torch.no_grad()
def calibrate(model: nn.Module, arguments: tuple[Tensor, ...]) -> None:
    """Sets every BatchNorm's running statistics to those of one batch, and switches to eval mode.

    This makes an untrained encoder a fair baseline: with the initial statistics, its features barely differ
    between images.

    Args:
        model: The module, which is modified in place.
        arguments: The inputs of the one forward pass, `model(*arguments)`.

    Example:
        >>> import torch
        >>> from tilefuse.evaluation import calibrate
        >>> norm = torch.nn.BatchNorm1d(1)
        >>> calibrate(norm, (torch.tensor([[3.0], [5.0], [7.0]]),))
        >>> norm.running_mean, norm.running_var, norm.training
        (tensor([5.]), tensor([4.]), False)
    """
    momenta = {norm: norm.momentum for norm in model.modules() if isinstance(norm, BATCH_NORM)}
    for norm in momenta:
        norm.momentum = 1.0
    try:
        model.train()(*arguments)
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
    model.eval()
