"""Tile code for a softmax over dot products, shared by the register design and the slab design.

A score is the raw dot product of an anchor (a row) and a candidate (a column). A row's softmax is
`exp2((score - row_max) * scale) / sumexp`. The subtraction comes first, so that the largest term is exactly
1, however large the scores.
"""

from typing import Any, NamedTuple

import torch

import triton
import triton.language as tl
from tilefuse.kernels.launch import block_size
from tilefuse.kernels.tiles import Matrix, dot, load, load_scalar, to_int64

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.4e38)  # the row_max of no scores: finite, since -inf minus itself is NaN


class Skip(NamedTuple):
    """Anchor i ignores candidate j where (anchor_start + i) // span == (candidate_start + j) // span."""

    span: int
    anchor_start: int = 0
    candidate_start: int = 0


class LogitScale(NamedTuple):
    """logits = scores / temperature, or scores * multiplier. One is a `Scalar`, and the other is None."""

    temperature: Any
    multiplier: Any = None


class Statistics(NamedTuple):
    """A few float32 numbers for each row of a softmax, in a contiguous tensor (kinds, batches * rows)."""

    data: Any
    start: int  # of the first row
    rows: int
    kind_stride: int
    batch_stride: int = 0


def product_step(dtype: torch.dtype, width: int) -> int:
    """BLOCK_K: how many columns `products` multiplies at once."""
    if dtype == torch.float32:
        return 16
    return block_size(width, 128) if width <= 128 else 64


@triton.jit
def exponent_scale(temperature: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full((), LOG2_E, tl.float32), load_scalar(temperature))


@triton.jit
def log2_scale(scale: LogitScale) -> tl.tensor:
    """What turns scores into the arguments of `exp2`."""
    if scale.temperature is None:
        result = load_scalar(scale.multiplier) * LOG2_E
    else:
        result = exponent_scale(scale.temperature)
    return result


@triton.jit
def _statistic_at(statistics: Statistics, kind: int, rows: tl.tensor, batch: tl.tensor) -> tl.tensor:
    first = to_int64(kind) * statistics.kind_stride + to_int64(batch) * statistics.batch_stride
    return statistics.data + first + statistics.start + rows


@triton.jit
def load_statistic(statistics: Statistics, kind: int, rows: tl.tensor, batch: tl.tensor = 0) -> tl.tensor:
    return tl.load(_statistic_at(statistics, kind, rows, batch), mask=rows < statistics.rows, other=0.0)


@triton.jit
def store_statistics(statistics: Statistics, rows: tl.tensor, kinds: tl.tuple, batch: tl.tensor = 0) -> None:
    for kind in tl.static_range(len(kinds)):
        tl.store(_statistic_at(statistics, kind, rows, batch), kinds[kind], mask=rows < statistics.rows)


@triton.jit
def products(
    anchors: Matrix,
    rows: tl.tensor,
    candidates: Matrix,
    others: tl.tensor,
    batch: tl.tensor,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`anchors[rows] @ candidates[others].T`, for rows too wide to hold."""
    total = tl.zeros((rows.shape[0], others.shape[0]), tl.float32)
    for first in range(0, anchors.columns, BLOCK_K):
        columns = first + tl.arange(0, BLOCK_K)
        tile = load(candidates, others, columns, batch)
        total = dot(load(anchors, rows, columns, batch), tl.trans(tile), total, PRECISION)
    return total


@triton.jit
def diagonal(square: tl.tensor) -> tl.tensor:
    """Rows' products are taken from a `dot` where they must round as those of the other tiles do."""
    indices = tl.arange(0, square.shape[0])
    return tl.sum(tl.where(indices[:, None] == indices[None, :], square, 0.0), 1)


@triton.jit
def mask_tile(
    tile: tl.tensor, fill: tl.constexpr, top: tl.tensor, left: tl.tensor, count: int, skip: Skip
) -> tl.tensor:
    """Fills the entries past `count` candidates, and the skipped ones. Most tiles have none, and branch."""
    height: tl.constexpr = tile.shape[0]
    length: tl.constexpr = tile.shape[1]
    others = left + tl.arange(0, length)[None, :]
    if left + length > count:
        tile = tl.where(others < count, tile, fill)
    if skip is not None:
        offset = skip.candidate_start + left - (skip.anchor_start + top)
        if (offset - skip.span < height - 1) & (offset + skip.span > 1 - length):
            groups = (skip.anchor_start + top + tl.arange(0, height)) // skip.span
            past = skip.candidate_start + others - groups[:, None] * skip.span
            tile = tl.where((past < 0) | (past >= skip.span), tile, fill)
    return tile


@triton.jit
def store_positives(
    positives: Statistics, scores: tl.tensor, top: tl.tensor, left: tl.tensor, skip: Skip
) -> None:
    """Saves the scores that `skip` is about to hide: (i, i) for a span of 1, and (i, i ^ 1) for 2."""
    offset = skip.anchor_start + top - left
    if (offset < scores.shape[1]) & (offset + scores.shape[0] > 0):
        rows = top + tl.arange(0, scores.shape[0])
        column = ((skip.anchor_start + rows) ^ (skip.span - 1)) - left
        picked = tl.sum(tl.where(column[:, None] == tl.arange(0, scores.shape[1])[None, :], scores, 0.0), 1)
        here = (rows < positives.rows) & (column >= 0) & (column < scores.shape[1])
        tl.store(positives.data + positives.start + rows, picked, mask=here)


@triton.jit
def online_softmax(row_max: tl.tensor, sumexp: tl.tensor, scores: tl.tensor, scale: tl.tensor) -> Any:
    """One step: the new `row_max` and `sumexp`, the tile's exponentials, and the factor on the earlier ones.

    `row_max` may drop a NaN, but `sumexp` keeps it.
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    terms = tl.exp2((scores - new_max[:, None]) * scale)
    rescale = tl.exp2((row_max - new_max) * scale)
    return new_max, sumexp * rescale + tl.sum(terms, 1), terms, rescale
