"""Each row's contrastive loss, from its positive's score and a softmax over its negatives alone.

With odds = p(negatives) / p(positive), the loss is log1p(odds) and its slope is 1 - p_pos = odds / (1 +
odds). Neither cancels when the loss is near 0.

Saved per row: the max score, (1 - p_pos) / sumexp, and 1 - p_pos.
"""

from typing import Any

from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.derivatives import UNSHIFTED_SCALE
from tilefuse.kernels.launch import Settings, Table, block_size, ceil_div, launch
from tilefuse.kernels.partials import MERGE, Partials, merge_readouts, merge_statistics
from tilefuse.kernels.softmax_tiles import (
    LOG2_E,
    LogitScale,
    Statistics,
    log2_scale,
    store_statistics,
)
from tilefuse.kernels.tiles import INTERPRETED, Matrix, block_range, load, load_scalar, matrix, to_int64
from tilefuse.utils.dtypes import empty_float32

_ONE_PROGRAM = Table(Settings(16, 1, BLOCK_M=512, SPLITS=8))
_MANY_PROGRAMS = Table(Settings(4, 1, BLOCK_M=64, SPLITS=16))
# One program merges this many partials in less time than another launch would take to add the programs' sums.
_MAX_PARTIALS_PER_PROGRAM = 2048 * 32


def batch_losses(
    positives: Tensor,
    by_row: Partials,
    by_column: Partials | None,
    scale: LogitScale,
    factor: float | None,
    cosines: bool,
) -> tuple[Tensor, Tensor]:
    """The losses of a batch against itself, and the statistics: the rows', then the columns'.

    With `by_column`, a pair's loss is the mean of its two. With `factor`, the losses' sum times it is
    returned. `cosines` prepares the statistics for `both_cosine_softmaxes`.
    """
    count, sides = by_row.rows, 1 if by_column is None else 2
    one_program = factor is not None and sides * count * by_row.splits <= _MAX_PARTIALS_PER_PROGRAM
    table = _ONE_PROGRAM if one_program else _MANY_PROGRAMS
    block = table.on(positives.device)["BLOCK_M"]
    programs = 1 if one_program else ceil_div(count, block)
    losses = empty_float32(positives, *([count] if factor is None else [] if one_program else [programs]))
    statistics = empty_float32(positives, 3, sides * count)
    operands = positives, by_row, by_column, scale, factor, losses, statistics
    launch(
        _batch_loss_kernel,
        (programs,),
        table,
        *operands,
        COSINES=cosines,
        BLOCK_M=block,
        sanitize_overflow=False,
    )
    return losses if factor is None or one_program else losses.sum(), statistics


def query_losses(
    queries: Tensor, keys: Tensor, partials: Partials, scale: LogitScale, mean_negative: Tensor
) -> tuple[Tensor, Tensor]:
    """Each query's loss for picking its key, and the statistics. Readouts are merged into `mean_negative`."""
    count = partials.rows
    losses, statistics = empty_float32(queries, count), empty_float32(queries, 3, count)
    launch(
        _query_loss_kernel,
        lambda settings: (ceil_div(count, settings["BLOCK_M"]),),
        MERGE,
        matrix(queries),
        matrix(keys),
        partials,
        scale,
        losses,
        Statistics(statistics, 0, count, count),
        None if partials.readouts is None else mean_negative,
        mean_negative.shape[1],
        BLOCK_D=block_size(queries.shape[1], 64),
    )
    return losses, statistics


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    rounded = 1.0 + x
    return tl.where(rounded == 1.0, x, tl.log(rounded) * (x / (rounded - 1.0)))


@triton.jit
def _loss(
    positive: tl.tensor, row_max: tl.tensor, sumexp: tl.tensor, scale: tl.tensor, COSINES: tl.constexpr
) -> Any:
    """The loss, and the three statistics."""
    positive = tl.where(positive == float("inf"), float("nan"), positive)  # as in a softmax
    # Past 2^64 the 1 in 1 + odds is lost, and the rest of the exponent adds to the loss as it is.
    exponent = (row_max - positive) * scale
    odds = sumexp * tl.exp2(tl.where(exponent > 64.0, 64.0, exponent))
    loss = log1p(odds) + tl.maximum(exponent - 64.0, 0.0) / LOG2_E
    p_negatives = odds / (1.0 + odds)
    weight = p_negatives / sumexp
    if COSINES and scale <= UNSHIFTED_SCALE:
        weight *= tl.exp2(-row_max * scale)
        row_max = tl.zeros_like(row_max)
    return loss, row_max, tl.where(sumexp == 0, 0.0, weight), p_negatives


@triton.jit
def _side_losses(
    positive: tl.tensor,
    partials: Partials,
    rows: tl.tensor,
    scale: tl.tensor,
    statistics: tl.tensor,
    stride: int,
    COSINES: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    row_max, sumexp = merge_statistics(partials, rows, scale, SPLITS)
    results = _loss(positive, row_max, sumexp, scale, COSINES)
    for kind in tl.static_range(3):
        tl.store(statistics + to_int64(stride) * kind + rows, results[kind + 1], mask=rows < partials.rows)
    return results[0]


@triton.jit(debug=True)
def _batch_loss_kernel(
    positives: tl.tensor,
    by_row: Partials,
    by_column: Partials,  # or None
    logit_scale: LogitScale,
    factor: tl.tensor,  # a number, or None for per-row losses
    losses: tl.tensor,
    statistics: tl.tensor,
    COSINES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    # Checked here, since PyTorch would take four launches for it.
    if logit_scale.temperature is None:
        given = load_scalar(logit_scale.multiplier)
        tl.device_assert((given > 0) & (given < float("inf")), "logit_scale must be positive and finite")
    else:
        given = load_scalar(logit_scale.temperature)
        tl.device_assert((given > 0) & (given < float("inf")), "temperature must be positive and finite")

    count, scale = by_row.rows, log2_scale(logit_scale)
    stride = count if by_column is None else 2 * count
    total = tl.zeros((BLOCK_M,), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(count, BLOCK_M), tl.num_programs(0)):
        rows = block_range(block, BLOCK_M)
        positive = tl.load(positives + rows, mask=rows < count, other=0.0)
        loss = _side_losses(positive, by_row, rows, scale, statistics, stride, COSINES, SPLITS)
        if by_column is not None:
            loss += _side_losses(
                positive, by_column, rows, scale, statistics + count, stride, COSINES, SPLITS
            )
            loss *= 0.5
        if factor is None:
            tl.store(losses + rows, loss, mask=rows < count)
        else:
            total += tl.where(rows < count, loss, 0.0)
    if factor is not None:
        tl.store(losses + tl.program_id(0), tl.sum(total, 0) * load_scalar(factor))


@triton.jit
def _as_multiplied(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """In float32, as the tensor cores read it: the positive's score is rounded as the negatives' are."""
    if x.dtype == tl.float32 and PRECISION == "tf32" and not INTERPRETED:
        x = (x.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)  # 10 bits of mantissa
    return x.to(tl.float32)


@triton.jit
def _query_loss_kernel(
    queries: Matrix,
    keys: Matrix,
    partials: Partials,
    logit_scale: LogitScale,
    losses: tl.tensor,
    statistics: Statistics,
    mean_negative: tl.tensor,  # or None
    width: int,
    BLOCK_M: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    rows, scale = block_range(tl.program_id(0), BLOCK_M), log2_scale(logit_scale)
    row_max, sumexp = merge_statistics(partials, rows, scale, SPLITS)
    if mean_negative is not None:
        merge_readouts(mean_negative, width, partials, rows, row_max, sumexp, scale, 0.0, BLOCK_D)
    terms = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for step in range(tl.cdiv(queries.columns, BLOCK_D)):
        features = block_range(step, BLOCK_D)
        query = _as_multiplied(load(queries, rows, features), PRECISION)
        terms += query * _as_multiplied(load(keys, rows, features), PRECISION)
    positive = tl.sum(terms, 1)
    loss, row_max, weight, p_negatives = _loss(positive, row_max, sumexp, scale, False)
    tl.store(losses + rows, loss, mask=rows < partials.rows)
    store_statistics(statistics, rows, (row_max, weight, p_negatives))
