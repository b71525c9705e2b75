"""Tiles of a box of an RGB image, resized with antialiasing. Each pixel gathers its own filter taps."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from tilefuse.kernels.tiles import to_int64


class Images(NamedTuple):
    """(B, 3, H, W) of any strides: uint8, or floats from 0 to 1."""

    data: Any
    batch: int
    height: int
    width: int
    batch_stride: int
    channel_stride: int
    row_stride: int
    column_stride: int


class Span(NamedTuple):
    """A box along one axis, in source pixels."""

    first: Any  # the first pixel that the box touches
    last_start: Any  # the last pixel at which a filter may start, from `first`
    taps: Any  # the pixels that a filter reads
    offset: Any  # where the box starts, from `first`
    step: Any  # from one output to the next
    support: Any  # the filter's radius
    inverse_scale: Any  # 1 / max(step, 1): a filter widens when it shrinks an image


@triton.jit
def load_span(box: tl.tensor, length: int, size: int, BICUBIC: tl.constexpr) -> Span:
    """The span that starts at `box[0]` and is `box[2]` long, cut to [0, length]. NaN counts as 0."""
    start, extent, limit = tl.load(box), tl.load(box + 2), tl.cast(length, tl.float32)
    start = tl.minimum(tl.where(start > 0, start, 0.0), limit)
    end = tl.minimum(start + tl.where(extent > 0, extent, 0.0), limit)
    first = tl.minimum(tl.floor(start), limit - 1)
    touched = tl.maximum(tl.ceil(end) - first, 1.0)
    step = tl.div_rn(end - start, tl.cast(size, tl.float32))
    scale = tl.maximum(step, 1.0)
    support = 2 * scale if BICUBIC else scale
    taps = tl.minimum(tl.ceil(2 * support), touched)
    return Span(
        first.to(tl.int64), touched - taps, taps.to(tl.int32), start - first, step, support, 1 / scale
    )


@triton.jit
def resized_tile(
    images: Images,
    image: tl.tensor,
    vertical: Span,
    horizontal: Span,
    rows: tl.tensor,
    columns: tl.tensor,
    BICUBIC: tl.constexpr,
) -> tl.tensor:
    """Red, green and blue at these rows and columns, which must lie in the resized box. White is 1."""
    top, y = _first_tap(vertical, rows)
    left, first_x = _first_tap(horizontal, columns)
    row_pointers = images.data + to_int64(image) * images.batch_stride + top * images.row_stride
    red = tl.full((rows.shape[0], columns.shape[0]), 0, tl.float32)
    green, blue = red, red
    row_total, column_total = tl.full(y.shape, 0, tl.float32), tl.full(first_x.shape, 0, tl.float32)
    for _ in range(vertical.taps):
        row_weights = _filter(y * vertical.inverse_scale, BICUBIC)
        x, column_offsets = first_x, left * images.column_stride
        column_total = tl.full(first_x.shape, 0, tl.float32)
        for _ in tl.range(horizontal.taps, loop_unroll_factor=1):
            column_weights = _filter(x * horizontal.inverse_scale, BICUBIC)
            weights = row_weights[:, None] * column_weights[None, :]
            pointers = row_pointers[:, None] + column_offsets[None, :]
            red += weights * to_float32(tl.load(pointers))
            pointers += images.channel_stride
            green += weights * to_float32(tl.load(pointers))
            blue += weights * to_float32(tl.load(pointers + images.channel_stride))
            column_total += column_weights
            column_offsets += images.column_stride
            x += 1
        row_total += row_weights
        row_pointers += images.row_stride
        y += 1
    if images.data.dtype.element_ty == tl.uint8:
        column_total *= 255
    scale = (1 / row_total)[:, None] * (1 / column_total)[None, :]
    return red * scale, green * scale, blue * scale


@triton.jit
def to_float32(x: tl.tensor) -> tl.tensor:
    """A float, or an unsigned integer of up to 16 bits.

    A GPU converts such integers at an eighth of its rate of additions. As the low bits of the float 2^23,
    x gives 2^23 + x, so an OR and a subtraction do the same.
    """
    if x.dtype.is_int():
        result = (x.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    else:
        result = x.to(tl.float32)
    return result


@triton.jit
def _first_tap(span: Span, outputs: tl.tensor) -> tl.tensor:
    """Each output's first source pixel, and its distance from the filter's centre.

    A filter at the box's edge starts further in. Its extra taps weigh 0, so no load needs a mask.
    """
    centers = span.offset + span.step * (outputs.to(tl.float32) + 0.5)
    starts = tl.minimum(tl.maximum(tl.floor(centers - span.support + 0.5), 0.0), span.last_start)
    return span.first + starts.to(tl.int32), starts + 0.5 - centers


@triton.jit
def _filter(distance: tl.tensor, BICUBIC: tl.constexpr) -> tl.tensor:
    x = tl.abs(distance)
    if BICUBIC:  # Keys' cubic with a = -0.5, as in Pillow
        rest = tl.maximum(2 - x, 0.0)
        weights = tl.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (0.5 - 0.5 * x) * rest * rest)
    else:
        weights = tl.maximum(1 - x, 0.0)
    return weights
