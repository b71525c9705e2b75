"""Views from settings that are already drawn. No step depends on a value, so nothing waits for a GPU."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilefuse.reference.precision import widen

INTERPOLATIONS = ("bilinear", "bicubic")
OPTIONAL_STEPS = ("jitter", "grey", "blur", "solarize")
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)


class Draws(NamedTuple):
    """The settings of N views. View n shows image n mod B."""

    boxes: Tensor  # (N, 4): top, left, height and width, in pixels and fractions of them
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
            images = _jittered(images, draws.factors.to(images), draws.order)
        if "grey" not in unused:
            images = torch.where(_each(draws.grey), _grey(images), images)
        if "blur" not in unused:
            blur = _blur_weights(draws.sigma.to(images), size)[:, None]
            images = blur @ images @ blur.mT
        if "solarize" not in unused:
            images = torch.where(_each(draws.solarize) & (images >= 0.5), 1 - images, images)
        planes = [(images[:, c] - mean[c]) / std[c] for c in range(3)]
        return torch.stack(planes, dim=3).permute(0, 3, 1, 2)


def _each(values: Tensor) -> Tensor:
    return values[:, None, None, None]


def _resized_crops(images: Tensor, boxes: Tensor, flip: Tensor, size: int, interpolation: str) -> Tensor:
    batch, _, height, width = images.shape
    top, left, box_height, box_width = boxes.unbind(1)
    down = _resize_weights(top, box_height, height, size, interpolation)
    across = _resize_weights(left, box_width, width, size, interpolation)
    across = torch.where(flip[:, None, None], across.flip(1), across)
    copies = len(boxes) // max(batch, 1)
    rows = torch.einsum("kbyh,bchw->kbcyw", down.view(copies, batch, size, height), images)
    return (rows.flatten(0, 1) @ across.mT[:, None]).clamp(0, 1)  # a cubic overshoots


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
    bell = (-0.5 * (distances / sigma.clamp(min=0.01)) ** 2).exp()
    bell = bell * (distances <= (3 * sigma).ceil().clamp(max=size - 1))
    i, j, last = distances[:size, None], distances[:size], size - 1
    weights = bell[:, (i - j).abs()] + bell[:, i + j] * (j > 0) + bell[:, 2 * last - i - j] * (j < last)
    return weights / weights.sum(2, keepdim=True)


def _grey(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (0.2989 * red).add(green, alpha=0.587).add(blue, alpha=0.114)


def _jittered(images: Tensor, factors: Tensor, order: Tensor) -> Tensor:
    """The hue is costly, so all samples turn it at once, each with its own blends before and after."""
    ordered = factors.gather(1, order)
    hue_done = (order == HUE).cumsum(1) > 0
    for place in range(3):
        images = _blended(images, order[:, place], ordered[:, place].where(~hue_done[:, place], 1))
    images = _hue_turned(images, factors[:, HUE])
    for place in range(1, 4):
        images = _blended(images, order[:, place], ordered[:, place].where(hue_done[:, place - 1], 1))
    return images


def _blended(images: Tensor, kind: Tensor, factor: Tensor) -> Tensor:
    """Away from black (brightness), the image's mean grey (contrast), or each pixel's grey (saturation)."""
    grey, rest = _grey(images), 1 - factor
    level = _each(rest * (kind == CONTRAST)) * grey.mean((2, 3), keepdim=True)
    base = level.addcmul(_each(rest * (kind == SATURATION)), grey)
    return base.addcmul(_each(factor), images).clamp(0, 1)


def _hue_turned(images: Tensor, turns: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    most = images.amax(1, keepdim=True)
    chroma = most - images.amin(1, keepdim=True)
    # The hue is in sixths of a turn, with red at 0, green at 2 and blue at 4.
    hue = torch.where(green == most, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(red == most, green - blue, hue) / chroma.where(chroma > 0, 1) + 6 * _each(turns)
    away = hue - torch.arange(0, 6, 2, device=images.device)[:, None, None]
    away = (away - 6 * (away / 6).round()).abs()
    return most - chroma * (away - 1).clamp(0, 1)
