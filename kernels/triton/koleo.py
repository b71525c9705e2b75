"""KoLeo in exact float32: unit rows, each one's nearest other by a running top-1, and the distance to it."""

from typing import Any

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.tiles import Matrix, block_range, load, matrix, store
from tilefuse.kernels.top_k import best_keys, scores_and_indices
from tilefuse.kernels.unit_rows import launch_on_rows

SCAN = 512  # how many rows' neighbours a program looks through at once


def forward(x: Tensor, start: int, count: int, eps: float) -> tuple[Tensor, Tensor]:
    units, _ = _units(x, eps)
    if count == 0:  # a rank with no rows of its own
        return units.new_zeros(()), units.new_empty(0, dtype=torch.int64)
    keys = best_keys(units[start : start + count], units, 1, start, PRECISION="ieee")
    nearest, losses = scores_and_indices(keys[:, 0])[1], units.new_empty(count)
    launch_on_rows(_distances_kernel, count, x.shape[1], matrix(units), nearest, start, count, eps, losses)
    return losses.sum(), nearest


def backward(grad: Tensor, x: Tensor, nearest: Tensor, start: int, eps: float) -> Tensor:
    if len(nearest) == 0:
        return x.new_zeros(x.shape)
    units, lengths = _units(x, eps)
    gradient = x.new_empty(x.shape)
    arguments = matrix(units), lengths, nearest.contiguous(), start, len(nearest), eps, grad, matrix(gradient)
    launch_on_rows(_repel_kernel, *x.shape, *arguments, SCAN=SCAN)
    return gradient


def _units(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Stored, and not computed where they are used: equal rows must have units of equal bits."""
    units, lengths = x.new_empty(x.shape, dtype=torch.float32), x.new_empty(len(x), dtype=torch.float32)
    launch_on_rows(_units_kernel, *x.shape, matrix(x), eps, matrix(units), lengths)
    return units, lengths


@triton.jit
def _units_kernel(
    x: Matrix, eps: float, units: Matrix, lengths: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    rows, columns = block_range(tl.program_id(0), ROWS), tl.arange(0, WIDTH)
    # Near rows' units cancel in their gap, which leaves their roundings: let each be rounded only once.
    tile = load(x, rows, columns).to(tl.float32).to(tl.float64)
    length = tl.sqrt(tl.sum(tile * tile, 1))
    store(units, rows, columns, tile * (1.0 / tl.where(length < eps, eps, length))[:, None])
    tl.store(lengths + rows, length.to(tl.float32), mask=rows < x.rows)


@triton.jit
def _separation(gaps: tl.tensor, width: int, eps: float) -> Any:
    """`gaps + eps`, and its length."""
    shifted = tl.where(tl.arange(0, gaps.shape[1])[None, :] < width, gaps + eps, 0.0)
    return shifted, tl.sqrt_rn(tl.sum(shifted * shifted, 1))


@triton.jit
def _distances_kernel(
    units: Matrix,
    nearest: tl.tensor,
    start: int,
    count: int,
    eps: float,
    losses: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    places, columns = block_range(tl.program_id(0), ROWS), tl.arange(0, WIDTH)
    others = tl.load(nearest + places, mask=places < count, other=0)
    gaps = load(units, start + places, columns) - load(units, others, columns)
    _, distance = _separation(gaps, units.columns, eps)
    tl.store(losses + places, -tl.log(distance + eps), mask=places < count)


@triton.jit
def _push(gaps: tl.tensor, present: tl.tensor, width: int, eps: float) -> tl.tensor:
    """The slope of log(distance + eps) in the gaps. Equal rows have no direction in which to part."""
    shifted, distance = _separation(gaps, width, eps)
    apart = present & (tl.max((gaps != 0).to(tl.int32), 1) > 0) & (distance != 0)
    return tl.where(apart[:, None], shifted * tl.div_rn(1.0, distance * (distance + eps))[:, None], 0.0)


@triton.jit
def _repel_kernel(
    units: Matrix,
    lengths: tl.tensor,
    nearest: tl.tensor,
    start: int,
    count: int,
    eps: float,
    grad: tl.tensor,
    gradient: Matrix,
    SCAN: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    rows, columns = block_range(tl.program_id(0), ROWS), tl.arange(0, WIDTH)
    unit = load(units, rows, columns)
    has_loss = (rows >= start) & (rows < start + count)
    others = tl.load(nearest + (rows - start), mask=has_loss, other=0)
    total = -_push(unit - load(units, others, columns), has_loss, units.columns, eps)

    # Each row looks for those whose nearest it is, and adds their pushes in order: no atomics.
    for step in range(tl.cdiv(count, SCAN)):
        places = block_range(step, SCAN)
        chosen = tl.load(nearest + places, mask=places < count, other=-1)
        waiting = tl.where(chosen[None, :] == rows[:, None], places[None, :], count)
        first = tl.min(waiting, 1)
        while tl.min(first, 0) < count:
            total += _push(load(units, start + first, columns) - unit, first < count, units.columns, eps)
            waiting = tl.where(waiting == first[:, None], count, waiting)
            first = tl.min(waiting, 1)

    total *= tl.load(grad)
    length = tl.load(lengths + rows, mask=rows < units.rows, other=1.0)[:, None]
    along = tl.where(length < eps, 0.0, tl.sum(total * unit, 1, keep_dims=True))
    store(gradient, rows, columns, (total - along * unit) / tl.where(length < eps, eps, length))
