"""KoLeo in exact float32: normalises the rows, finds each one's nearest neighbour, and takes the distance."""

from typing import Any

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.backends.tuning.designs import designs
from tilefuse.kernels import top_k, top_k_slabs
from tilefuse.kernels.tiles import Matrix, block_range, load, matrix, store, to_int64
from tilefuse.kernels.top_k_keys import unpack
from tilefuse.kernels.unit_rows import launch_on_rows
from tilefuse.utils.dtypes import empty_float32

SCAN = 512  # how many entries of `nearest` the backward kernel compares at once

_designs = designs("koleo")(top_k_slabs.design_costs)


def forward(x: Tensor, start: int, count: int, eps: float, mean: bool) -> tuple[Tensor, Tensor]:
    nearest, losses = x.new_empty(count, dtype=torch.int64), empty_float32(x, count)
    if count == 0:  # a rank with no rows of its own
        return losses.sum(), nearest
    units, _ = _normalize(x, eps)
    queries = units[start : start + count]
    if _designs(units, count, *x.shape)[0] == "slabs":
        keys = top_k_slabs.best_keys(queries, units, 1, start)
    else:
        # With TF32 on, cuBLAS would round the rows, and only a flag of the whole process could stop it.
        keys = top_k.best_keys(queries, units, 1, start, PRECISION="ieee")
    launch_on_rows(_losses_kernel, count, x.shape[1], matrix(units), keys, start, count, eps, nearest, losses)
    return losses.mean() if mean else losses.sum(), nearest


def backward(grad: Tensor, x: Tensor, nearest: Tensor, start: int, eps: float, mean: bool) -> Tensor:
    count = len(nearest)
    if count == 0:
        return x.new_zeros(x.shape)
    units, norms = _normalize(x, eps)
    grad_x, grad_scale = x.new_empty(x.shape), 1 / count if mean else 1.0
    arguments = (
        matrix(units),
        norms,
        nearest.contiguous(),
        start,
        count,
        eps,
        grad,
        grad_scale,
        matrix(grad_x),
    )
    launch_on_rows(_backward_kernel, *x.shape, *arguments, SCAN=SCAN)
    return grad_x


def _normalize(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The unit rows and the norms. One kernel stores them for all others, so equal rows get equal bits."""
    units, norms = empty_float32(x, *x.shape), empty_float32(x, len(x))
    launch_on_rows(_units_kernel, *x.shape, matrix(x), eps, matrix(units), norms)
    return units, norms


@triton.jit
def _units_kernel(
    x: Matrix, eps: float, units: Matrix, norms: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    rows, columns = block_range(tl.program_id(0), ROWS), tl.arange(0, WIDTH)
    # In float64, so that a unit row is rounded once. The difference of two near rows is mostly that rounding.
    tile = load(x, rows, columns).to(tl.float32).to(tl.float64)
    norm = tl.sqrt(tl.sum(tile * tile, 1))
    store(units, rows, columns, tile * (1.0 / tl.where(norm < eps, eps, norm))[:, None])
    tl.store(norms + rows, norm.to(tl.float32), mask=rows < x.rows)


@triton.jit
def _pairwise_distance(difference: tl.tensor, width: int, eps: float) -> Any:
    """`difference + eps`, and its norm."""
    shifted = tl.where(tl.arange(0, difference.shape[1])[None, :] < width, difference + eps, 0.0)
    return shifted, tl.sqrt_rn(tl.sum(shifted * shifted, 1))


@triton.jit
def _losses_kernel(
    units: Matrix,
    keys: tl.tensor,
    start: int,
    count: int,
    eps: float,
    nearest: tl.tensor,
    losses: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    rows, columns = block_range(tl.program_id(0), ROWS), tl.arange(0, WIDTH)
    _, neighbours, _ = unpack(tl.load(keys + rows, mask=rows < count, other=0))
    difference = load(units, start + rows, columns) - load(units, neighbours, columns)
    _, distance = _pairwise_distance(difference, units.columns, eps)
    tl.store(nearest + rows, to_int64(neighbours), mask=rows < count)
    tl.store(losses + rows, -tl.log(distance + eps), mask=rows < count)


@triton.jit
def _log_distance_grad(difference: tl.tensor, mask: tl.tensor, width: int, eps: float) -> tl.tensor:
    """The gradient of log(distance + eps) by the difference. It is 0 for equal rows, and outside `mask`."""
    shifted, distance = _pairwise_distance(difference, width, eps)
    distinct = mask & (tl.max((difference != 0).to(tl.int32), 1) > 0) & (distance != 0)
    return tl.where(distinct[:, None], shifted * tl.div_rn(1.0, distance * (distance + eps))[:, None], 0.0)


@triton.jit
def _backward_kernel(
    units: Matrix,
    norms: tl.tensor,
    nearest: tl.tensor,
    start: int,
    count: int,
    eps: float,
    grad: tl.tensor,
    grad_scale: float,
    grad_x: Matrix,
    SCAN: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    rows, columns = block_range(tl.program_id(0), ROWS), tl.arange(0, WIDTH)
    unit = load(units, rows, columns)
    has_loss = (rows >= start) & (rows < start + count)
    neighbours = tl.load(nearest + (rows - start), mask=has_loss, other=0)
    grad_unit = -_log_distance_grad(unit - load(units, neighbours, columns), has_loss, units.columns, eps)

    # A row also gets a gradient from each row that has it as its neighbour. It searches `nearest` for those
    # and adds them in order, which needs no atomics.
    for step in range(tl.cdiv(count, SCAN)):
        offsets = block_range(step, SCAN)
        targets = tl.load(nearest + offsets, mask=offsets < count, other=-1)
        pending = tl.where(targets[None, :] == rows[:, None], offsets[None, :], count)
        source = tl.min(pending, 1)
        while tl.min(source, 0) < count:
            difference = load(units, start + source, columns) - unit
            grad_unit += _log_distance_grad(difference, source < count, units.columns, eps)
            pending = tl.where(pending == source[:, None], count, pending)
            source = tl.min(pending, 1)

    grad_unit *= tl.load(grad) * grad_scale
    norm = tl.load(norms + rows, mask=rows < units.rows, other=1.0)[:, None]
    radial = tl.where(norm < eps, 0.0, tl.sum(grad_unit * unit, 1, keep_dims=True))
    store(grad_x, rows, columns, (grad_unit - radial * unit) / tl.where(norm < eps, eps, norm))
