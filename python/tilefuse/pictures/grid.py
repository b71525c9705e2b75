"""Image grids with a row per sample and titled columns, and helpers that prepare their contents."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from tilefuse.encoders.inference import normalization
from tilefuse.views import center_view

MAX_ROWS = 8
_CELL, _GAP, _TOP = 1.25, 0.06, 0.65  # inches


def center_crops(batch: tuple[Tensor, ...], encoder: Any) -> Tensor:
    """The encoder's normalised inputs for the first MAX_ROWS images of `(pixels,)` or `(pixels, sizes)`."""
    sizes = batch[1][:MAX_ROWS] if len(batch) > 1 else None
    return center_view(
        batch[0][:MAX_ROWS], sizes, encoder.pretrained_cfg["input_size"][-1], **normalization(encoder)
    )


@contextlib.contextmanager
def eval_no_grad(module: nn.Module) -> Iterator[None]:
    """Eval mode and no_grad, so that drawing a figure does not update BatchNorm's statistics."""
    training = module.training
    try:
        module.eval()
        with torch.no_grad():
            yield
    finally:
        module.train(training)


def denormalize(images: Tensor, encoder: Any = None) -> Tensor:
    """Maps images (B, 3, H, W) that are normalised for `encoder` back to [0, 1]."""
    mean, std = torch.tensor(list(normalization(encoder).values()), device=images.device)[..., None, None]
    return (images * std + mean).clamp(0, 1)


def image_grid(title: str, columns: dict[str, Tensor]) -> Figure:
    """Each column holds RGB images (N, 3, H, W) or heat maps (N, H, W), with values in [0, 1]."""
    rows, pitch = len(next(iter(columns.values()))), _CELL + _GAP
    width, height = len(columns) * pitch + _GAP, rows * pitch + _TOP
    figure = Figure(figsize=(width, height), dpi=128)
    figure.text(_GAP / width, 1 - 0.1 / height, title, weight="bold", va="top")
    for column, (name, images) in enumerate(columns.items()):
        for row, image in enumerate(images.detach().float().cpu()):
            left, bottom = _GAP + column * pitch, _GAP + (rows - 1 - row) * pitch
            axes = figure.add_axes((left / width, bottom / height, _CELL / width, _CELL / height))
            pixels = image.movedim(0, -1) if image.ndim == 3 else image
            axes.imshow(pixels.numpy(), cmap="inferno", vmin=0, vmax=1)
            axes.set_axis_off()
            if row == 0:
                axes.set_title(name, size=9, pad=4)
    return figure
