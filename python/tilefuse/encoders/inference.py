"""Runs an encoder on plain images, with the preprocessing that it expects."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tilefuse.data import Images, ordered_batches
from tilefuse.data.images import random_indices
from tilefuse.encoders.tokens import image_and_patch_features
from tilefuse.utils.checks import check_integer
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
            **normalization(encoder),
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


def normalization(encoder: Any) -> dict[str, Any]:
    """The `mean` and `std` that the encoder expects, as keyword arguments. The default is ImageNet's."""
    config = getattr(encoder, "pretrained_cfg", {})
    return {"mean": tuple(config.get("mean", MEAN)), "std": tuple(config.get("std", STD))}


def encode_batches(
    encoder: nn.Module, images: Images, preprocessing: Preprocessing, batch_size: int, patches: bool = False
) -> Iterator[tuple[tuple[Tensor, ...], Tensor]]:
    """For each batch of readable images, yields `(features (B, D),)` and their indices, in eval mode.

    With `patches`, the tuple also has the last feature map (B, C, h, w).
    """
    weight = next(encoder.parameters(), torch.empty(0))
    modes = {module: module.training for module in encoder.modules()}
    encoder.eval()
    try:
        for inputs, indices in preprocessing.batches(images, batch_size, weight.device):
            inputs = inputs.to(weight.dtype)
            with torch.no_grad():
                outputs = image_and_patch_features(encoder, inputs) if patches else (encoder(inputs),)
            check_features(outputs[0], len(inputs))
            yield outputs, indices
    finally:
        for module, training in modes.items():
            module.training = training


def accept_size(encoder: Any, size: int | None) -> None:
    """Makes a timm model that takes only one size take `size`."""
    if size is not None and not getattr(encoder, "dynamic_img_size", False):
        resize_input(encoder, size)


def resize_input(encoder: Any, size: int) -> None:
    """Resamples a timm model's position embeddings, if it has any."""
    config = getattr(encoder, "pretrained_cfg", {})
    if hasattr(encoder, "set_input_size") and tuple(config.get("input_size", ()))[1:] != (size, size):
        with explain_input_errors(f"images of {size} pixels"):
            encoder.set_input_size(img_size=(size, size))
        encoder.pretrained_cfg = encoder.pretrained_cfg | {"input_size": (3, size, size)}


@contextlib.contextmanager
def explain_input_errors(inputs: str) -> Iterator[None]:
    """Re-raises an encoder's error as a ValueError that says which `inputs` it could not take."""
    try:
        yield
    except (AssertionError, RuntimeError, TypeError) as error:
        raise ValueError(f"the encoder cannot take {inputs}: {' '.join(str(error).split())}") from error


def check_shape(output: object, batch: int) -> None:
    if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != batch:
        got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(f"the encoder must return features (B, D); for {batch} images it returned {got}")


def check_features(output: Any, batch: int) -> None:
    check_shape(output, batch)
    if not output.isfinite().all():
        raise ValueError("the encoder's features hold NaN or infinity, as after a training that diverged")
