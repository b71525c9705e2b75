"""Where to crop. A box is a row of top, left, height and width, and `sizes` (N, 2) are floats."""

import math

import torch
from torch import Tensor

TRIES = 10
CHANCES = 2 * TRIES + 2  # the random numbers that one box takes


def random_boxes(
    sizes: Tensor, scale: tuple[float, float], ratio: tuple[float, float], chances: Tensor
) -> Tensor:
    """torchvision's RandomResizedCrop, from `chances` (N, CHANCES) that are uniform in [0, 1)."""
    shares, aspects, places = chances.split([TRIES, TRIES, 2], dim=1)
    areas = between(*scale, shares) * sizes.prod(1, keepdim=True)
    aspects = between(math.log(ratio[0]), math.log(ratio[1]), aspects).exp()
    heights, widths = (areas / aspects).sqrt().round(), (areas * aspects).sqrt().round()

    height, width = sizes.split(1, dim=1)
    fits = (heights > 0) & (heights <= height) & (widths > 0) & (widths <= width)
    found, first = fits.max(1, keepdim=True)
    drawn = torch.cat([heights.gather(1, first), widths.gather(1, first)], dim=1)
    # If no try fits, the largest box of an allowed ratio, in the centre.
    largest = torch.cat([width / ratio[0], height * ratio[1]], dim=1).round().clamp(min=1).minimum(sizes)

    sides = torch.where(found, drawn, largest)
    corners = torch.where(found, places * (sizes - sides + 1), (sizes - sides) / 2).floor()
    return torch.cat([corners, sides], dim=1)


def center_boxes(sizes: Tensor, size: int, crop: float) -> Tensor:
    """What is left by resizing the shorter side to `size / crop` and keeping the central size×size."""
    resized = (sizes * math.floor(size / crop) / sizes.amin(1, keepdim=True)).floor()
    corners = ((resized - size) / 2).round()
    return torch.cat([corners * sizes / resized, size * sizes / resized], dim=1)


def squeezed(boxes: Tensor, sizes: Tensor, height: int, width: int) -> Tensor:
    """Boxes in images of these sizes, once each image is squeezed onto height×width."""
    rows, columns = boxes[:, 0::2] * height / sizes[:, :1], boxes[:, 1::2] * width / sizes[:, 1:]
    return torch.stack([rows, columns], dim=2).flatten(1)


def between(low: float, high: float, chances: Tensor) -> Tensor:
    return low + (high - low) * chances
