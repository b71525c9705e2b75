"""Augmentation parameters from uniform random numbers. A box is (top, left, height, width)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tilefuse.reference.render_views import Draws

Range = tuple[float, float]

_TRIES = 10  # attempts at a crop that fits, as in torchvision
# Uniform numbers per view: for the crop, the colour jitter's factors, their order, and the other steps.
_PARTS = [2 * _TRIES + 2, 4, 4, 6]
UNIFORMS_PER_VIEW = sum(_PARTS)


class Distribution(NamedTuple):
    """The ranges that parameters are drawn from, and each step's probability."""

    scale: Range
    ratio: Range
    brightness: Range
    contrast: Range
    saturation: Range
    hue: Range
    sigma: Range
    flip: float
    jitter: float
    grey: float
    blur: float
    solarize: float


def draw_views(uniforms: Tensor, sizes: Tensor, height: int, width: int, distribution: Distribution) -> Draws:
    """`uniforms` (N, UNIFORMS_PER_VIEW) are in [0, 1). `sizes` (N, 2) are floats: see `rescale_boxes`."""
    box, strengths, sort_keys, others = uniforms.split(_PARTS, dim=1)
    flip, jitter, grey, blur, sigma, solarize = others.unbind(1)
    ranges = distribution.brightness, distribution.contrast, distribution.saturation, distribution.hue
    jittered = jitter < distribution.jitter
    factors = [
        _between(*bounds, strength).where(jittered, neutral)
        for bounds, strength, neutral in zip(ranges, strengths.unbind(1), (1, 1, 1, 0), strict=True)
    ]
    boxes = _random_boxes(sizes, distribution.scale, distribution.ratio, box)
    return Draws(
        boxes=rescale_boxes(boxes, sizes, height, width),
        flip=flip < distribution.flip,
        factors=torch.stack(factors, dim=1),
        order=sort_keys.argsort(dim=1, stable=True),
        grey=grey < distribution.grey,
        sigma=_between(*distribution.sigma, sigma).where(blur < distribution.blur, 0),
        solarize=solarize < distribution.solarize,
    )


def rescale_boxes(boxes: Tensor, sizes: Tensor, height: int, width: int) -> Tensor:
    """Rescales boxes from images of these `sizes` to the same images resized to height×width."""
    rows, columns = boxes[:, 0::2] * height / sizes[:, :1], boxes[:, 1::2] * width / sizes[:, 1:]
    return torch.stack([rows, columns], dim=2).flatten(1)


def _random_boxes(sizes: Tensor, scale: Range, ratio: Range, uniforms: Tensor) -> Tensor:
    """torchvision's RandomResizedCrop."""
    fractions, aspects, offsets = uniforms.split([_TRIES, _TRIES, 2], dim=1)
    areas = _between(*scale, fractions) * sizes.prod(1, keepdim=True)
    aspects = _between(math.log(ratio[0]), math.log(ratio[1]), aspects).exp()
    heights, widths = (areas / aspects).sqrt().round(), (areas * aspects).sqrt().round()

    height, width = sizes.split(1, dim=1)
    fits = (heights > 0) & (heights <= height) & (widths > 0) & (widths <= width)
    found, first = fits.max(1, keepdim=True)
    drawn = torch.cat([heights.gather(1, first), widths.gather(1, first)], dim=1)
    # If no try fits, the largest box of an allowed ratio, in the centre.
    largest = torch.cat([width / ratio[0], height * ratio[1]], dim=1).round().clamp(min=1).minimum(sizes)

    sides = torch.where(found, drawn, largest)
    corners = torch.where(found, offsets * (sizes - sides + 1), (sizes - sides) / 2).floor()
    return torch.cat([corners, sides], dim=1)


def _between(low: float, high: float, uniforms: Tensor) -> Tensor:
    return low + (high - low) * uniforms
