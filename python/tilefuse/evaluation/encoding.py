"""Images to features, as the encoder expects to see them."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from tilefuse.data import Images, ordered_batches
from tilefuse.evaluation.splits import random_rows
from tilefuse.utils.checks import check_integer
from tilefuse.views import MEAN, STD, center_view

_CALIBRATION_IMAGES = 256


@dataclass(frozen=True)
class Input:
    """What an encoder expects: the middle `crop` of each image, `size` pixels wide, normalised."""

    size: int
    crop: float
    interpolation: str
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    @classmethod
    def of(cls, encoder: nn.Module, size: int | None = None) -> "Input":
        """From timm's `pretrained_cfg`. A module without one needs `size`."""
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
        """The square onto which files are squeezed: with room for the crop of a 3:2 photograph, if needed.

        Square files that already have the encoder's size are not resampled, and so score as arrays do.
        """
        shuffled = images.subset(random_rows(len(images), len(images), seed=0))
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

    def sample(self, images: Images, seed: int, device: torch.device) -> Tensor:
        """The encoder's inputs for enough random images to calibrate it, as one batch."""
        chosen = images.subset(random_rows(len(images), _CALIBRATION_IMAGES, seed))
        return torch.cat([inputs for inputs, _ in self.batches(chosen, 128, device)])


@torch.no_grad()
def features(
    encoder: nn.Module, images: Images, *, batch_size: int = 128, image_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The features (M, D) of the M readable images, in order, and their indices (M,). Both are on the CPU.

    The encoder runs where its weights are, in evaluation mode, and gets its own mode back. Its
    `pretrained_cfg` gives the input's size, crop and normalisation; `image_size` replaces the size.
    """
    weight = next(encoder.parameters(), torch.empty(0))
    rows, count = torch.empty(0, 0), 0
    kept: list[Tensor] = []
    modes = {module: module.training for module in encoder.modules()}
    encoder.eval()
    try:
        for inputs, indices in Input.of(encoder, image_size).batches(images, batch_size, weight.device):
            output = encoder(inputs.to(weight.dtype))
            _check(output, len(inputs))
            if not kept:  # joining the batches at the end would take twice the memory
                rows = torch.empty(len(images), output.shape[1])
            rows[count : count + len(output)] = output
            count += len(output)
            kept.append(indices)
    finally:
        for module, training in modes.items():
            module.training = training
    if not kept:
        raise ValueError(f"none of the {len(images)} images can be read")
    return rows[:count], torch.cat(kept)


@torch.no_grad()
def feature_width(encoder: nn.Module, size: int, device: torch.device) -> int:
    """D, from a trial on noise, which also shows a broken encoder before any image is read."""
    noise = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    with taking(f"RGB images of {size} pixels"):
        output = encoder.eval()(noise.to(device))
    _check(output, len(noise))
    return output.shape[1]


@contextlib.contextmanager
def taking(inputs: str) -> Iterator[None]:
    """Around a call of an encoder, whose own error does not say that its `inputs` are at fault."""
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
    """Gives the BatchNorms the statistics of the call `model(*arguments)`, and sets evaluation mode.

    It makes an untrained encoder a fair baseline: under the initial statistics its features barely differ.
    """
    momenta = {norm: norm.momentum for norm in model.modules() if isinstance(norm, _BatchNorm)}
    for norm in momenta:
        norm.momentum = 1.0
    try:
        model.train()(*arguments)
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
    model.eval()
