"""Applies drawn augmentation parameters. No step branches on a value, so the host never waits for a GPU."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilefuse.reference.precision import widen

INTERPOLATIONS = ("bilinear", "bicubic")
OPTIONAL_STEPS = ("jitter", "grey", "blur", "solarize")
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)


class Draws(NamedTuple):
    """The augmentation parameters of N views. View n shows image n mod B."""

    boxes: Tensor  # (N, 4): top, left, height and width, in pixels, which may be fractional
    flip: Tensor  # (N), bool
    factors: Tensor  # (N, 4): of brightness, contrast and saturation, then the hue's shift in turns
    order: Tensor  # (N, 4), int64: the factors' columns, in the order in which they apply
    grey: Tensor  # (N), bool
    sigma: Tensor  # (N): the blur's, or 0 for none
    solarize: Tensor  # (N), bool

    @classmethod
    def only_crop(cls, boxes: Tensor) -> "Draws":
        never = boxes.new_zeros(len(boxes), dtype=torch.bool)
        order = torch.arange(4, device=boxes.device).expand(len(boxes), 4)
        return cls(boxes, never, (order != HUE).float(), order, never, never.float(), never)


def render_views(
    pixels: Tensor,
    draws: Draws,
    size: int,
    interpolation: str,
    mean: Sequence[float],
    std: Sequence[float],
    unused: Collection[str] = (),
) -> Tensor:
    with torch.autocast("cpu" if pixels.is_meta else pixels.device.type, enabled=False):
        images = pixels.float() / 255 if pixels.dtype == torch.uint8 else widen(pixels)
        images = _resized_crops(images, draws.boxes.to(images), draws.flip, size, interpolation)
        if "jitter" not in unused:
            images = _color_jitter(images, draws.factors.to(images), draws.order)
        if "grey" not in unused:
            images = torch.where(_per_image(draws.grey), _grey(images), images)
        if "blur" not in unused:
            blur = _blur_weights(draws.sigma.to(images), size)[:, None]
            images = blur @ images @ blur.mT
        if "solarize" not in unused:
            images = torch.where(_per_image(draws.solarize) & (images >= 0.5), 1 - images, images)
        planes = [(images[:, c] - mean[c]) / std[c] for c in range(3)]
        return torch.stack(planes, dim=3).permute(0, 3, 1, 2)


def _per_image(values: Tensor) -> Tensor:
    return values[:, None, None, None]


def _resized_crops(images: Tensor, boxes: Tensor, flip: Tensor, size: int, interpolation: str) -> Tensor:
    batch, _, height, width = images.shape
    top, left, box_height, box_width = boxes.unbind(1)
    row_weights = _resize_weights(top, box_height, height, size, interpolation)
    column_weights = _resize_weights(left, box_width, width, size, interpolation)
    column_weights = torch.where(flip[:, None, None], column_weights.flip(1), column_weights)
    copies = len(boxes) // max(batch, 1)
    rows = torch.einsum("kbyh,bchw->kbcyw", row_weights.view(copies, batch, size, height), images)
    return (rows.flatten(0, 1) @ column_weights.mT[:, None]).clamp(0, 1)  # a cubic overshoots


def _resize_weights(start: Tensor, extent: Tensor, length: int, size: int, interpolation: str) -> Tensor:
    """(N, size, length): an antialiased resize that reads only the pixels which its span touches."""
    start, extent = start[:, None, None], extent[:, None, None]
    start = start.nan_to_num(0).clamp(0, length)
    end = (start + extent.nan_to_num(0).clamp(min=0)).clamp(max=length)
    first = start.floor().clamp(max=length - 1)
    source = torch.arange(length, device=start.device) - first
    inside = (source >= 0) & (source < (end.ceil() - first).clamp(min=1))

    step = (end - start) / size
    centers = (
        start - first + step * (torch.arange(size, device=start.device, dtype=start.dtype)[:, None] + 0.5)
    )
    x = (source + 0.5 - centers).abs() / step.clamp(min=1)
    if interpolation == "bilinear":
        weights = (1 - x).clamp(min=0)
    else:  # Keys' cubic with a = -0.5, as in Pillow
        weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (x - 1) * (2 - x).clamp(min=0) ** 2)
    weights = weights * inside
    return weights / weights.sum(2, keepdim=True)


def _blur_weights(sigma: Tensor, size: int) -> Tensor:
    """(N, size, size): a Gaussian that reaches 3 sigma, mirrored at the edges."""
    sigma = sigma.where(sigma > 0, 0)[:, None]
    distances = torch.arange(2 * size, device=sigma.device)
    gaussian = (-0.5 * (distances / sigma.clamp(min=0.01)) ** 2).exp()
    gaussian = gaussian * (distances <= (3 * sigma).ceil().clamp(max=size - 1))
    i, j, last = distances[:size, None], distances[:size], size - 1
    weights = (
        gaussian[:, (i - j).abs()] + gaussian[:, i + j] * (j > 0) + gaussian[:, 2 * last - i - j] * (j < last)
    )
    return weights / weights.sum(2, keepdim=True)


def _grey(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (0.2989 * red).add(green, alpha=0.587).add(blue, alpha=0.114)


def _color_jitter(images: Tensor, factors: Tensor, order: Tensor) -> Tensor:
    """ColorJitter with its own order of steps for each sample.

    The hue shift is costly, so it runs once for all samples, between two rounds of the other three steps.
    A factor of 1 turns a step off in the round where it does not belong.
    """
    ordered = factors.gather(1, order)
    hue_done = (order == HUE).cumsum(1) > 0
    for step in range(3):
        images = _blend(images, order[:, step], ordered[:, step].where(~hue_done[:, step], 1))
    images = _shift_hue(images, factors[:, HUE])
    for step in range(1, 4):
        images = _blend(images, order[:, step], ordered[:, step].where(hue_done[:, step - 1], 1))
    return images


def _blend(images: Tensor, kind: Tensor, factor: Tensor) -> Tensor:
    """Blends with black (brightness), the image's mean grey (contrast) or each pixel's grey (saturation)."""
    grey, rest = _grey(images), 1 - factor
    level = _per_image(rest * (kind == CONTRAST)) * grey.mean((2, 3), keepdim=True)
    base = level.addcmul(_per_image(rest * (kind == SATURATION)), grey)
    return base.addcmul(_per_image(factor), images).clamp(0, 1)


def _shift_hue(images: Tensor, turns: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    # The hue is in sixths of a turn, with red at 0, green at 2 and blue at 4.
    hue = torch.where(green == value, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(red == value, green - blue, hue) / chroma.where(chroma > 0, 1) + 6 * _per_image(turns)
    distance = hue - torch.arange(0, 6, 2, device=images.device)[:, None, None]
    distance = (distance - 6 * (distance / 6).round()).abs()
    return value - chroma * (distance - 1).clamp(0, 1)
