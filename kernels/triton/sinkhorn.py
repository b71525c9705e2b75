"""Sinkhorn-Knopp in logarithms. Nothing of the logits' size is written but the assignment.

The state is what each column has taken off `logits / temperature`, in two parts (K,): `first`, from the first
iteration, and `rest`, from all later ones. `first` is as large as the logits, and would round `rest` away.
For the same reason a sum of exponentials is kept as (max, sumexp), and not as one logarithm.
"""

import math
from typing import Any

from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.launch import Settings, Table, block_size, ceil_div, launch
from tilefuse.kernels.softmax_tiles import LOG2_E, LOWEST
from tilefuse.kernels.splits import check_counts, split_count, split_range
from tilefuse.kernels.tiles import Matrix, Scalar, block_range, load, load_scalar, matrix, store, to_int64
from tilefuse.kernels.unit_rows import launch_on_rows
from tilefuse.utils.dtypes import empty_float32

_TILES = Table(Settings(4, 1, maxnreg=128))  # left alone, ptxas spills to stay within 80
_TILE_ELEMENTS = 2048
_MIN_SPLIT_STEPS = 8  # shorter splits would spend more on their partials, and on merging them, than they save


def balance(logits: Tensor, temperature: Scalar, iterations: int) -> Tensor:
    first = rest = None
    for _ in range(iterations):
        first, rest = _iterate(logits, temperature, first, rest)
    return _assign(logits, temperature, first, rest)


def center(logits: Tensor, temperature: Scalar, iterations: int) -> Tensor:
    first = rest = None
    for _ in range(iterations - 1):
        first, rest = _iterate(logits, temperature, first, rest)
    partials, shift = _column_partials(logits, temperature, first, rest), _log_column_mean(logits)
    # What `_iterate` left out of the earlier iterations goes back in.
    return _column_logsumexp(partials, max(iterations - 2, 0) * shift, rest, first, temperature)


def column_logs(logits: Tensor, offsets: Tensor | None, temperature: Scalar) -> Tensor:
    first, rest = (None, None) if offsets is None else offsets.contiguous()
    return _column_logsumexp(_column_partials(logits, temperature, first, rest), 0.0)


def assign(logits: Tensor, offsets: Tensor, temperature: Scalar) -> Tensor:
    return _assign(logits, temperature, *offsets.contiguous())


def _iterate(
    logits: Tensor, temperature: Scalar, first: Tensor | None, rest: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """`first` and `rest` after one more iteration."""
    partials = _column_partials(logits, temperature, first, rest)
    if first is None:
        return _column_logsumexp(partials, 0.0), None
    return first, _column_logsumexp(partials, -_log_column_mean(logits), rest)


def _log_column_mean(logits: Tensor) -> float:
    """Once the rows sum to 1, the columns' sums average B / K.

    A softmax ignores a shift of all columns, so that is left out of `rest`, which then stays small.
    """
    return math.log(logits.shape[0] / logits.shape[1])


def _column_logsumexp(
    partials: Tensor,
    shift: float,
    rest: Tensor | None = None,
    first: Tensor | None = None,
    temperature: Scalar | None = None,
) -> Tensor:
    """`(log(column sums) + shift + rest + first) * temperature`, without the terms that are None."""
    _, splits, count = partials.shape
    out = empty_float32(partials, count)
    launch_on_rows(
        _logsumexp_kernel, count, splits, matrix(partials.mT), shift, rest, first, temperature, out
    )
    return out


def _column_partials(
    logits: Tensor, temperature: Scalar, first: Tensor | None, rest: Tensor | None
) -> Tensor:
    """The columns' sums by split. After the first iteration, the rows are normalised before."""
    row_sums = None if first is None else _row_sums(logits, temperature, first, rest)
    return _partials(logits, temperature, first, rest, row_sums, axis=0)


def _row_sums(logits: Tensor, temperature: Scalar, first: Tensor | None, rest: Tensor | None) -> Tensor:
    """Each row's max, then each row's sumexp: 2B contiguous numbers."""
    partials = _partials(logits, temperature, first, rest, None, axis=1)
    _, splits, count = partials.shape
    if splits == 1:
        return partials
    merged = empty_float32(logits, 2, count)
    launch_on_rows(_merge_sums_kernel, count, splits, matrix(partials.mT), merged)
    return merged


def _partials(
    logits: Tensor,
    temperature: Scalar,
    first: Tensor | None,
    rest: Tensor | None,
    row_sums: Tensor | None,
    axis: int,
) -> Tensor:
    """(max, sumexp) by split, (2, splits, n), along `axis`.

    The terms are `exp(logits / temperature - first - rest) / row_sums`.
    """
    tiles, tile = _tiling(logits, max_columns=_TILE_ELEMENTS if axis else 1024)
    blocks, steps = tiles[1 - axis], tiles[axis]
    splits = split_count(ceil_div(steps, _MIN_SPLIT_STEPS), blocks, logits.device, resident=8)
    partials = empty_float32(logits, 2, splits, logits.shape[1 - axis])
    arguments = matrix(logits), temperature, first, rest, row_sums, matrix(partials)
    launch(_sums_kernel, (blocks, splits), _TILES, *arguments, AXIS=axis, **tile)
    return partials


def _assign(logits: Tensor, temperature: Scalar, first: Tensor | None, rest: Tensor | None) -> Tensor:
    row_sums, assignment = _row_sums(logits, temperature, first, rest), empty_float32(logits, *logits.shape)
    tiles, tile = _tiling(logits, max_columns=1024)
    arguments = matrix(logits), temperature, first, rest, row_sums, matrix(assignment)
    launch(_assign_kernel, (tiles[0] * tiles[1],), _TILES, *arguments, **tile)
    return assignment


def _tiling(logits: Tensor, max_columns: int) -> tuple[tuple[int, int], dict[str, int]]:
    """The number of tiles along each axis, and their shape."""
    batch, prototypes = logits.shape
    check_counts(samples=batch, prototypes=prototypes)
    block_n = block_size(prototypes, max_columns, minimum=64)
    block_m = _TILE_ELEMENTS // block_n
    return (ceil_div(batch, block_m), ceil_div(prototypes, block_n)), {"BLOCK_M": block_m, "BLOCK_N": block_n}


@triton.jit
def _load_logs(
    logits: Matrix,
    temperature: tl.tensor,
    first: tl.tensor,  # or None
    rest: tl.tensor,  # or None
    row_sums: tl.tensor,  # or None
    rows: tl.tensor,
    columns: tl.tensor,
) -> Any:
    """A tile of `logits / temperature - first - row_max`, with -inf out of bounds; `rest`; the rows' sumexp.

    `rest` is small, so the caller subtracts it last.
    """
    row_mask, column_mask = (rows < logits.rows)[:, None], (columns < logits.columns)[None, :]
    logs = tl.div_rn(load(logits, rows, columns).to(tl.float32), load_scalar(temperature))
    if first is not None:
        logs -= tl.load(first + columns[None, :], mask=column_mask, other=0.0)
    rest_tile = tl.zeros((1, columns.shape[0]), tl.float32)
    if rest is not None:
        rest_tile = tl.load(rest + columns[None, :], mask=column_mask, other=0.0)
    row_sumexp = tl.full((rows.shape[0], 1), 1.0, tl.float32)
    if row_sums is not None:
        logs -= tl.load(row_sums + rows[:, None], mask=row_mask, other=0.0)
        row_sumexp = tl.load(row_sums + logits.rows + rows[:, None], mask=row_mask, other=1.0)
    return tl.where(row_mask & column_mask, logs, float("-inf")), rest_tile, row_sumexp


@triton.jit
def _sums_kernel(
    logits: Matrix,
    temperature: tl.tensor,
    first: tl.tensor,
    rest: tl.tensor,
    row_sums: tl.tensor,
    partials: Matrix,
    AXIS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    block, split = tl.program_id(0), tl.program_id(1)
    BLOCK_OUT: tl.constexpr = BLOCK_M if AXIS else BLOCK_N
    steps = tl.cdiv(logits.columns, BLOCK_N) if AXIS else tl.cdiv(logits.rows, BLOCK_M)
    running_max, sumexp = tl.full((BLOCK_OUT,), LOWEST, tl.float32), tl.zeros((BLOCK_OUT,), tl.float32)
    begin, end = split_range(split, partials.rows, steps)
    for step in range(begin, end):
        rows = block_range(block if AXIS else step, BLOCK_M)
        columns = block_range(step if AXIS else block, BLOCK_N)
        logs, rest_tile, row_sumexp = _load_logs(logits, temperature, first, rest, row_sums, rows, columns)
        # The max stays finite, so that an infinite term makes the sum infinite, as in logsumexp, and not NaN.
        new_max = tl.minimum(tl.maximum(running_max, tl.max(logs - rest_tile, AXIS)), -LOWEST)
        terms = tl.exp2((logs - tl.expand_dims(new_max, AXIS) - rest_tile) * LOG2_E) * tl.div_rn(
            1.0, row_sumexp
        )
        sumexp = sumexp * tl.exp2((running_max - new_max) * LOG2_E) + tl.sum(terms, AXIS)
        running_max = new_max

    offsets = block_range(block, BLOCK_OUT)
    pointers = partials.data + to_int64(split) * partials.row_stride + offsets
    tl.store(pointers, running_max, mask=offsets < partials.columns)
    tl.store(pointers + partials.batch_stride, sumexp, mask=offsets < partials.columns)


@triton.jit
def _merge(partials: Matrix, offsets: tl.tensor, SPLITS: tl.constexpr) -> Any:
    """The max and sumexp over all splits, from partials (2, n, splits)."""
    splits = tl.arange(0, SPLITS)
    maxes = tl.where((splits < partials.columns)[None, :], load(partials, offsets, splits), float("-inf"))
    total_max = tl.max(maxes, 1)
    return total_max, tl.sum(
        load(partials, offsets, splits, 1) * tl.exp2((maxes - total_max[:, None]) * LOG2_E), 1
    )


@triton.jit
def _merge_sums_kernel(partials: Matrix, merged: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> None:
    rows = block_range(tl.program_id(0), ROWS)
    row_max, sumexp = _merge(partials, rows, WIDTH)
    tl.store(merged + rows, row_max, mask=rows < partials.rows)
    tl.store(merged + partials.rows + rows, sumexp, mask=rows < partials.rows)


@triton.jit
def _logsumexp_kernel(
    partials: Matrix,
    shift: float,
    rest: tl.tensor,  # or None
    first: tl.tensor,  # or None
    temperature: tl.tensor,  # or None
    out: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    columns = block_range(tl.program_id(0), ROWS)
    mask = columns < partials.rows
    column_max, sumexp = _merge(partials, columns, WIDTH)
    logs = column_max + tl.log(sumexp) + shift
    if rest is not None:
        logs += tl.load(rest + columns, mask=mask, other=0.0)
    if first is not None:
        logs += tl.load(first + columns, mask=mask, other=0.0)
    if temperature is not None:
        logs *= load_scalar(temperature)
    tl.store(out + columns, logs, mask=mask)


@triton.jit
def _assign_kernel(
    logits: Matrix,
    temperature: tl.tensor,
    first: tl.tensor,
    rest: tl.tensor,
    row_sums: tl.tensor,
    assignment: Matrix,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    blocks_n = tl.cdiv(logits.columns, BLOCK_N)
    rows = block_range(tl.program_id(0) // blocks_n, BLOCK_M)
    columns = block_range(tl.program_id(0) % blocks_n, BLOCK_N)
    logs, rest_tile, row_sumexp = _load_logs(logits, temperature, first, rest, row_sums, rows, columns)
    store(assignment, rows, columns, tl.exp2((logs - rest_tile) * LOG2_E) * tl.div_rn(1.0, row_sumexp))
