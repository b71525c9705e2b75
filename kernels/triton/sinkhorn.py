"""The steps of Sinkhorn-Knopp in logarithms. Nothing of the logits' size is written but the assignment.

A sum of exponentials is kept as its peak and its mass, `exp(logs - peak).sum()`. As one logarithm, a large
peak would round the mass away.
"""

from typing import Any

from torch import Tensor

import triton
import triton.language as tl
from tilefuse.dtypes import empty_float32
from tilefuse.kernels.launch import Settings, Table, block_size, ceil_div, launch
from tilefuse.kernels.softmax_tiles import LOG2_E, LOWEST
from tilefuse.kernels.splits import check_counts, split_count, split_range
from tilefuse.kernels.tiles import Matrix, Scalar, block_range, load, load_scalar, matrix, store, to_int64
from tilefuse.kernels.unit_rows import launch_on_rows

_TILES = Table(Settings(4, 1, maxnreg=128))  # left alone, ptxas spills to stay within 80
_ELEMENTS = 2048  # of a tile


def column_logs(logits: Tensor, offsets: Tensor | None, temperature: Scalar) -> Tensor:
    row_sums = None
    if offsets is not None:
        offsets = offsets.contiguous()
        row_sums = _sums(logits, temperature, offsets, None, axis=1)
    row_maxes, sumexps = _sums(logits, temperature, offsets, row_sums, axis=0)
    return row_maxes + sumexps.log()


def assign(logits: Tensor, offsets: Tensor, temperature: Scalar) -> Tensor:
    offsets, assignment = offsets.contiguous(), empty_float32(logits, *logits.shape)
    row_sums = _sums(logits, temperature, offsets, None, axis=1)
    counts, tile = _tiling(logits, longest=1024)
    arguments = matrix(logits), temperature, offsets, row_sums, matrix(assignment)
    launch(_assign_kernel, (counts[0] * counts[1],), _TILES, *arguments, **tile)
    return assignment


def _tiling(logits: Tensor, longest: int) -> tuple[tuple[int, int], dict[str, int]]:
    """The number of tiles down and across, and their shape."""
    batch, prototypes = logits.shape
    check_counts(samples=batch, prototypes=prototypes)
    columns = block_size(prototypes, longest, least=64)
    rows = _ELEMENTS // columns
    return (ceil_div(batch, rows), ceil_div(prototypes, columns)), {"ROWS": rows, "COLUMNS": columns}


def _sums(
    logits: Tensor, temperature: Scalar, offsets: Tensor | None, row_sums: Tensor | None, axis: int
) -> Tensor:
    """The peaks and masses (2, n) along `axis` of `exp(logits / temperature - offsets) / row_sums`."""
    counts, tile = _tiling(logits, longest=_ELEMENTS if axis else 1024)
    count, blocks = logits.shape[1 - axis], counts[1 - axis]
    splits = split_count(counts[axis], blocks, logits.device, resident=8)
    partials = empty_float32(logits, 2, splits, count)
    arguments = matrix(logits), temperature, offsets, row_sums, matrix(partials)
    launch(_sums_kernel, (blocks, splits), _TILES, *arguments, AXIS=axis, **tile)
    if splits == 1:
        return partials[:, 0]
    merged = empty_float32(logits, 2, count)
    launch_on_rows(_merge_sums_kernel, count, splits, matrix(partials.mT), merged)
    return merged


@triton.jit
def _logs(
    logits: Matrix,
    temperature: tl.tensor,
    offsets: tl.tensor,  # (2, K), taken off in turn; or None
    row_sums: tl.tensor,  # or None
    rows: tl.tensor,
    columns: tl.tensor,
) -> Any:
    """A tile of `logits / temperature - offsets[0]` less its rows' peaks, and -inf past its ends.

    With it `offsets[1]`, which is small and so is taken off last, and the rows' masses.
    """
    down, across = rows < logits.rows, columns < logits.columns
    logs = tl.div_rn(load(logits, rows, columns).to(tl.float32), load_scalar(temperature))
    rest = tl.zeros((1, columns.shape[0]), tl.float32)
    if offsets is not None:
        logs -= tl.load(offsets + columns[None, :], mask=across[None, :], other=0.0)
        rest = tl.load(offsets + logits.columns + columns[None, :], mask=across[None, :], other=0.0)
    sumexps = tl.full((rows.shape[0], 1), 1.0, tl.float32)
    if row_sums is not None:
        logs -= tl.load(row_sums + rows, mask=down, other=0.0)[:, None]
        sumexps = tl.load(row_sums + logits.rows + rows, mask=down, other=1.0)[:, None]
    return tl.where(down[:, None] & across[None, :], logs, float("-inf")), rest, sumexps


@triton.jit
def _sums_kernel(
    logits: Matrix,
    temperature: tl.tensor,
    offsets: tl.tensor,
    row_sums: tl.tensor,
    partials: Matrix,
    AXIS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    block, split = tl.program_id(0), tl.program_id(1)
    OWN: tl.constexpr = ROWS if AXIS else COLUMNS
    steps = tl.cdiv(logits.columns, COLUMNS) if AXIS else tl.cdiv(logits.rows, ROWS)
    row_max, sumexp = tl.full((OWN,), LOWEST, tl.float32), tl.zeros((OWN,), tl.float32)
    begin, end = split_range(split, partials.rows, steps)
    for step in range(begin, end):
        rows, columns = (
            block_range(block if AXIS else step, ROWS),
            block_range(step if AXIS else block, COLUMNS),
        )
        logs, rest, sumexps = _logs(logits, temperature, offsets, row_sums, rows, columns)
        # Under a finite peak an infinite term makes the sum infinite, as in logsumexp, and not NaN.
        new_max = tl.minimum(tl.maximum(row_max, tl.max(logs - rest, AXIS)), -LOWEST)
        terms = tl.exp2((logs - tl.expand_dims(new_max, AXIS) - rest) * LOG2_E) * tl.div_rn(1.0, sumexps)
        row_max, sumexp = new_max, sumexp * tl.exp2((row_max - new_max) * LOG2_E) + tl.sum(terms, AXIS)

    own = block_range(block, OWN)
    row_maxes = partials.data + to_int64(split) * partials.row_stride + own
    tl.store(row_maxes, row_max, mask=own < partials.columns)
    tl.store(row_maxes + partials.batch_stride, sumexp, mask=own < partials.columns)


@triton.jit
def _merge_sums_kernel(partials: Matrix, merged: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> None:
    rows, splits = block_range(tl.program_id(0), ROWS), tl.arange(0, WIDTH)
    row_maxes = tl.where((splits < partials.columns)[None, :], load(partials, rows, splits), float("-inf"))
    row_max = tl.max(row_maxes, 1)
    sumexp = tl.sum(load(partials, rows, splits, 1) * tl.exp2((row_maxes - row_max[:, None]) * LOG2_E), 1)
    tl.store(merged + rows, row_max, mask=rows < partials.rows)
    tl.store(merged + partials.rows + rows, sumexp, mask=rows < partials.rows)


@triton.jit
def _assign_kernel(
    logits: Matrix,
    temperature: tl.tensor,
    offsets: tl.tensor,
    row_sums: tl.tensor,
    assignment: Matrix,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(logits.columns, COLUMNS)
    rows, columns = (
        block_range(tl.program_id(0) // across, ROWS),
        block_range(tl.program_id(0) % across, COLUMNS),
    )
    logs, rest, sumexps = _logs(logits, temperature, offsets, row_sums, rows, columns)
    store(assignment, rows, columns, tl.exp2((logs - rest) * LOG2_E) * tl.div_rn(1.0, sumexps))
