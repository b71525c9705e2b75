"""Images to features, as the encoder expects to see them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from tilefuse.data import Images, ordered_batches
from tilefuse.views import MEAN, STD, center_view


@dataclass(frozen=True)
class Input:
    """What an encoder expects: the middle `crop` of each image, `size` pixels wide, normalised."""

    size: int
    crop: float = 1.0
    mean: tuple[float, ...] = MEAN
    std: tuple[float, ...] = STD

    @classmethod
    def of(cls, encoder: nn.Module, size: int | None = None) -> "Input":
        """From timm's `pretrained_cfg`. A module without one needs `size`."""
        config = getattr(encoder, "pretrained_cfg", {})
        if size is None and "input_size" not in config:
            raise ValueError("the encoder has no pretrained_cfg to give its input's size; pass image_size")
        return cls(
            config["input_size"][-1] if size is None else size,
            config.get("crop_pct") or 1.0,
            tuple(config.get("mean", MEAN)),
            tuple(config.get("std", STD)),
        )

    @property
    def side(self) -> int:
        """Files are squeezed whole onto a square, so the crop of a 3:2 photograph needs this many pixels."""
        return math.ceil(1.5 * self.size / self.crop)

    def batches(self, images: Images, batch_size: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """One pass over the readable images: the encoder's inputs, and their indices."""
        for pixels, sizes, indices in ordered_batches(images, batch_size, side=self.side):
            if len(indices):
                pixels, sizes = pixels.to(device), sizes.to(device)
                yield center_view(pixels, sizes, self.size, crop=self.crop, mean=self.mean, std=self.std), indices


@torch.no_grad()
def features(
    encoder: nn.Module, images: Images, *, batch_size: int = 128, image_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The features (M, D) of the M readable images, in order, and their indices (M,). Both are on the CPU.

    The encoder runs where its weights are, in evaluation mode, and gets its own mode back. Its
    `pretrained_cfg` gives the input's size, crop and normalisation; `image_size` replaces the size.
    """
    weight = next(encoder.parameters(), torch.empty(0))
    rows, kept, count = torch.empty(0, 0), [], 0
    modes = {module: module.training for module in encoder.modules()}
    encoder.eval()
    try:
        for inputs, indices in Input.of(encoder, image_size).batches(images, batch_size, weight.device):
            output = encoder(inputs.to(weight.dtype))
            _check(output, len(inputs))
            if not kept:
                rows = torch.empty(len(images), output.shape[1])  # joining batches would take twice the memory
            rows[count : count + len(output)] = output
            count += len(output)
            kept.append(indices)
    finally:
        for module, training in modes.items():
            module.training = training
    if not kept:
        raise ValueError(f"none of the {len(images)} images can be read")
    return rows[:count], torch.cat(kept)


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
