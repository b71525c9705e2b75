from collections.abc import Sequence

import torch
from torch import Tensor

from tilefuse.ops import checks
from tilefuse.reference import render_views as reference
from tilefuse.reference.render_views import Draws


def render_views(
    pixels: Tensor, draws: Draws, size: int, interpolation: str, mean: Sequence[float], std: Sequence[float]
) -> Tensor:
    """The views that `draws` describe, normalised: (N, 3, size, size), channels last."""
    return reference.render_views(pixels, draws, size, interpolation, mean, std)


def check_pixels(pixels: Tensor) -> None:
    checks.Arguments().tensor("pixels", pixels, "B", 3, "H", "W")
    if pixels.dtype != torch.uint8 and not pixels.is_floating_point():
        raise TypeError(f"pixels must be uint8, or floats from 0 to 1; got {pixels.dtype}")
    if 0 in pixels.shape[2:]:
        raise ValueError(f"pixels must have a height and a width; got {tuple(pixels.shape)}")
