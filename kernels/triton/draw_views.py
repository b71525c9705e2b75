"""A batch's random settings from its uniform numbers, in one launch for each kind of view."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.launch import Settings, Table, ceil_div, launch
from tilefuse.kernels.render_views import Draws
from tilefuse.kernels.tiles import Matrix, block_range, optional_matrix, to_int64

_VIEWS = Table(Settings(4, 1, BLOCK=32))
_TRIES = tl.constexpr(10)  # at a box that fits
# Where each part of a view's uniform numbers starts. The tries' areas come first.
_ASPECTS, _CORNER, _FACTORS, _RANKS, _STEPS, _COLUMNS = (tl.constexpr(x) for x in (10, 20, 22, 26, 30, 36))


class _Range(NamedTuple):
    low: float
    width: float


def draw(
    uniforms: list[Tensor], sizes: Tensor | None, height: int, width: int, distributions: list[float]
) -> list[Tensor]:
    """See `tilefuse.ops.draw_views`. Each tensor of `uniforms` has an equal part of `distributions`."""
    like, count = uniforms[0], sum([len(x) for x in uniforms])
    draws = Draws(
        boxes=like.new_empty((count, 4)),
        flip=like.new_empty(count, dtype=torch.bool),
        factors=like.new_empty((count, 4)),
        order=like.new_empty((count, 4), dtype=torch.int64),
        grey=like.new_empty(count, dtype=torch.bool),
        sigma=like.new_empty(count),
        solarize=like.new_empty(count, dtype=torch.bool),
    )
    first, length = 0, len(distributions) // len(uniforms)
    for index, numbers in enumerate(uniforms):
        view_distributions = distributions[index * length : (index + 1) * length]
        _draw_rows(numbers.contiguous(), sizes, draws, first, height, width, view_distributions)
        first += len(numbers)
    return list(draws)


def _draw_rows(
    uniforms: Tensor,
    sizes: Tensor | None,
    draws: Draws,
    first: int,
    height: int,
    width: int,
    distribution: list[float],
) -> None:
    """`distribution` is a flattened `tilefuse.reference.draw_views.Distribution`."""
    count, ratio = len(uniforms), (distribution[2], distribution[3])
    bounds = [*distribution[:2], *map(math.log, ratio), *distribution[4:14]]
    area, aspect, *factors, sigma = [_Range(a, b - a) for a, b in zip(bounds[::2], bounds[1::2], strict=True)]
    launch(
        _draw_kernel,
        lambda s: (ceil_div(count, s["BLOCK"]),),
        _VIEWS,
        uniforms,
        optional_matrix(sizes),
        draws,
        first,
        count,
        float(height),
        float(width),
        ratio,
        area,
        aspect,
        tuple(factors),
        sigma,
        tuple(distribution[14:]),
        enable_fp_fusion=False,  # round as PyTorch's separate operators do
    )


@triton.jit(debug=True, do_not_specialize=["first", "count"])
def _draw_kernel(
    uniforms: tl.tensor,
    sizes: Matrix | None,
    draws: Draws,
    first: int,
    count: int,
    height: float,
    width: float,
    ratio: tl.tensor,
    area: _Range,
    aspect: _Range,
    factors: tl.tensor,
    sigma: _Range,
    probabilities: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    views = block_range(to_int64(tl.program_id(0)), BLOCK)
    inside = views < count
    views = tl.minimum(views, count - 1)
    numbers, rows = uniforms + views * _COLUMNS, first + views

    # Each image's sides before it was resized onto height × width.
    if sizes is None:
        full_height, full_width = tl.full((BLOCK,), height, tl.float32), tl.full((BLOCK,), width, tl.float32)
    else:
        pointers = sizes.data + views % sizes.rows * sizes.row_stride
        full_height, full_width = tl.load(pointers), tl.load(pointers + sizes.column_stride)
        full_height, full_width = full_height.to(tl.float32), full_width.to(tl.float32)
        valid = (full_height >= 1) & (full_width >= 1)
        tl.device_assert(valid, "sizes must hold heights and widths of at least 1")

    top, left, box_height, box_width = _random_box(numbers, full_height, full_width, ratio, area, aspect)
    boxes = draws.boxes + 4 * rows
    tl.store(boxes, tl.div_rn(top * height, full_height), mask=inside)
    tl.store(boxes + 1, tl.div_rn(left * width, full_width), mask=inside)
    tl.store(boxes + 2, tl.div_rn(box_height * height, full_height), mask=inside)
    tl.store(boxes + 3, tl.div_rn(box_width * width, full_width), mask=inside)

    # The last six numbers: flip, jitter, grey, blur, the blur's sigma, and solarise.
    steps = numbers + _STEPS
    jittered, blurred = tl.load(steps + 1) < probabilities[1], tl.load(steps + 3) < probabilities[3]
    tl.store(draws.flip + rows, tl.load(steps) < probabilities[0], mask=inside)
    tl.store(draws.grey + rows, tl.load(steps + 2) < probabilities[2], mask=inside)
    tl.store(draws.sigma + rows, tl.where(blurred, _within(sigma, tl.load(steps + 4)), 0.0), mask=inside)
    tl.store(draws.solarize + rows, tl.load(steps + 5) < probabilities[4], mask=inside)

    for kind in tl.static_range(4):
        factor = _within(factors[kind], tl.load(numbers + _FACTORS + kind))
        factor = tl.where(jittered, factor, 0.0 if kind == 3 else 1.0)  # the hue is a shift
        tl.store(draws.factors + 4 * rows + kind, factor, mask=inside)

        # A stable argsort: a kind's step is the count of those that sort before it.
        kind_rank, step = tl.load(numbers + _RANKS + kind), tl.full((BLOCK,), 0, tl.int32)
        for other in tl.static_range(4):
            rank = tl.load(numbers + _RANKS + other)
            step += (rank <= kind_rank if other < kind else rank < kind_rank).to(tl.int32)
        tl.store(draws.order + 4 * rows + step, kind, mask=inside)


@triton.jit
def _random_box(
    numbers: tl.tensor, height: tl.tensor, width: tl.tensor, ratio: tl.tensor, area: _Range, aspect: _Range
) -> tl.tensor:
    """torchvision's RandomResizedCrop: top, left, height and width."""
    tries = tl.minimum(tl.arange(0, 16), _TRIES - 1)[None, :]
    areas = _within(area, tl.load(numbers[:, None] + tries)) * (height * width)[:, None]
    aspects = _within(aspect, tl.load(numbers[:, None] + _ASPECTS + tries))
    aspects = tl.exp(aspects.to(tl.float64)).to(tl.float32)  # Triton's float32 exp is approximate
    heights, widths = _round(tl.sqrt_rn(tl.div_rn(areas, aspects))), _round(tl.sqrt_rn(areas * aspects))
    fits = (heights > 0) & (heights <= height[:, None]) & (widths > 0) & (widths <= width[:, None])
    first_fit = tl.min(tl.where(fits, tries, _TRIES), axis=1)
    found, chosen = first_fit < _TRIES, tries == first_fit[:, None]

    # If no try fits, the largest box of an allowed ratio, in the centre.
    least_ratio = tl.full(width.shape, ratio[0], tl.float32)
    tallest = tl.minimum(tl.maximum(_round(tl.div_rn(width, least_ratio)), 1.0), height)
    widest = tl.minimum(tl.maximum(_round(height * ratio[1]), 1.0), width)

    box_height = tl.where(found, tl.max(tl.where(chosen, heights, 0.0), axis=1), tallest)
    box_width = tl.where(found, tl.max(tl.where(chosen, widths, 0.0), axis=1), widest)
    top = _corner(tl.load(numbers + _CORNER), height - box_height, found)
    left = _corner(tl.load(numbers + _CORNER + 1), width - box_width, found)
    return top, left, box_height, box_width


@triton.jit
def _corner(uniform: tl.tensor, room: tl.tensor, found: tl.tensor) -> tl.tensor:
    return tl.floor(tl.where(found, uniform * (room + 1), room * 0.5))


@triton.jit
def _within(bounds: _Range, uniform: tl.tensor) -> tl.tensor:
    return bounds.low + bounds.width * uniform


@triton.jit
def _round(x: tl.tensor) -> tl.tensor:
    """To the nearest whole number, ties to even, for x ≥ 0. From 2^23 on, float32 has no fractions."""
    return tl.where(x < 8388608.0, x + 8388608.0 - 8388608.0, x)
