"""Masks of several rectangles, as DINOv2 takes them from Bao et al., 2022, "BEiT"."""

import math

import torch
from torch import Tensor

_RECTANGLES = 48  # enough to fill what their overlaps leave
_MIN_AREA, _MIN_ASPECT = 4, 0.3


def rectangle_masks(sizes: Tensor, grid: tuple[int, int], generator: torch.Generator) -> Tensor:
    """Masks (B, h, w) with exactly `sizes` (B,) patches each, so that no GPU is waited for to count them.

    A rectangle's area is uniform from 4 to what the earlier ones left, and its aspect is log-uniform from 0.3
    to 3.3. They are laid down in order until the count is reached, so the last may be cut short.
    """
    device = sizes.device
    draws = torch.rand(4, len(sizes), _RECTANGLES, generator=generator, device=generator.device).to(device)
    share, aspect, *places = draws
    remaining = sizes[:, None] * (1 - share).cumprod(1) / (1 - share)
    areas = _MIN_AREA + share * (remaining - _MIN_AREA).clamp(min=0)
    aspects = (math.log(_MIN_ASPECT) * (2 * aspect - 1)).exp()
    covered = []  # for the rows, then the columns: (B, rectangles, length)
    for length, squared, place in zip(grid, (areas * aspects, areas / aspects), places, strict=True):
        side = squared.sqrt().round().clamp(1, length)
        offsets = torch.arange(length, device=device) - (place * (length - side + 1)).floor()[..., None]
        covered.append((offsets >= 0) & (offsets < side[..., None]))
    inside = (covered[0][..., :, None] & covered[1][..., None, :]).flatten(2)
    first = torch.where(inside, torch.arange(_RECTANGLES, device=device)[:, None], _RECTANGLES).amin(1)
    return (first.argsort(dim=1, stable=True).argsort(1) < sizes[:, None]).unflatten(1, grid)
