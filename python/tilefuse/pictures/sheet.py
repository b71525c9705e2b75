"""Sheets of images: a row for each sample, and a titled column for each way of seeing it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from tilefuse.views import MEAN, STD, center_view

ROWS = 8
_CELL, _GAP, _TOP = 1.25, 0.06, 0.65  # inches


def plain_views(batch: tuple[Tensor, ...], encoder: Any) -> Tensor:
    """The first few images of `(pixels,)` or `(pixels, sizes)`, as the encoder takes them."""
    sizes = batch[1][:ROWS] if len(batch) > 1 else None
    return center_view(batch[0][:ROWS], sizes, encoder.pretrained_cfg["input_size"][-1])


@contextlib.contextmanager
def shown(module: nn.Module) -> Iterator[None]:
    """Eval mode and no gradient for a while, so that a picture leaves no trace in a run."""
    training = module.training
    try:
        module.eval()
        with torch.no_grad():
            yield
    finally:
        module.train(training)


def colors(images: Tensor) -> Tensor:
    """Normalised images (B, 3, H, W) back in the range from 0 to 1."""
    mean, std = torch.tensor([MEAN, STD], device=images.device)[..., None, None]
    return (images * std + mean).clamp(0, 1)


def sheet(title: str, columns: dict[str, Tensor]) -> Figure:
    """Each column is colours (N, 3, H, W) or heat (N, H, W), from 0 to 1."""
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
