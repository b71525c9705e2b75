"""The tile code of a softmax over dot products, whose matrix is never stored.

A program owns ROWS anchors and OUT columns of their result, and streams the candidates past them STREAM at a
time. A row's softmax is `exp2((score - row_max) * scale) / sumexp`, where a score is a raw dot product.
The subtraction comes first so that the greatest term is exactly 1, however large the scores.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.launch import Table, block_size, ceil_div, chip
from tilefuse.kernels.splits import check_counts
from tilefuse.kernels.tiles import Matrix, dot, load, load_scalar, round_to, to_int64

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.4e38)  # the peak of no scores: finite, since -inf minus itself is NaN
_GRAIN = tl.constexpr(128)  # a split has a whole number of these, whatever STREAM is tuned to


class Skip(NamedTuple):
    """Anchor i ignores candidate j where (anchor_start + i) // span == (candidate_start + j) // span."""

    span: int
    anchor_start: int = 0
    candidate_start: int = 0


class Tables(NamedTuple):
    """A kernel's ROWS and STREAM: for half precision by the wider of its operands, and for float32."""

    up_to_64: Table
    up_to_128: Table
    wider: Table
    float32: Table

    def pick(self, dtype: torch.dtype, *widths: int) -> Table:
        if dtype == torch.float32:
            return self.float32
        return self.up_to_64 if max(widths) <= 64 else self.up_to_128 if max(widths) <= 128 else self.wider


def product_step(dtype: torch.dtype, width: int) -> int:
    """How many columns `products` multiplies at once. Exact float32 keeps them all in registers."""
    if dtype == torch.float32:
        return 16
    return block_size(width, 128) if width <= 128 else 64


def result_step(dtype: torch.dtype, width: int) -> int:
    """OUT, for a result this wide. Each further OUT columns compute the scores again."""
    return block_size(width, 128 if dtype == torch.float32 else 256)


def candidate_splits(
    table: Table, anchors: Matrix, candidates: Matrix, copies: int, resident: int = 1
) -> int:
    """Among how many programs to split the candidates, so that each multiprocessor has `resident` of them.

    There are `copies` programs for each block of anchors already.
    """
    check_counts(rows=max(anchors.rows, candidates.rows))
    device = anchors.data.device
    room = resident * chip(device).processors // (copies * ceil_div(anchors.rows, table.on(device)["ROWS"]))
    return max(1, min(room, candidates.rows // _GRAIN.value))


def flipped(pair: Tensor) -> Matrix:
    """`pair.flip(0)` of a batch of two matrices (or one), without the copy."""
    batch_stride, *strides = pair.stride()
    return Matrix(pair[-1], pair.shape[1], pair.shape[2], strides[0], strides[1], -batch_stride)


@triton.jit
def exponent_scale(temperature: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full((), LOG2_E, tl.float32), load_scalar(temperature))


@triton.jit
def place(program: tl.tensor, count: int, width: int, ROWS: tl.constexpr, OUT: tl.constexpr) -> Any:
    """Which (count, width) matrix of results a program writes, its first row, and which OUT columns.

    Neighbouring programs read the same candidates, and so find them in the L2 cache.
    """
    chunks, blocks = (width + OUT - 1) // OUT, (count + ROWS - 1) // ROWS
    return program // chunks // blocks, program // chunks % blocks * ROWS, program % chunks


@triton.jit
def candidate_range(split: tl.tensor, splits: int, count: int, STREAM: tl.constexpr) -> Any:
    """Where this split's candidates begin and end. `candidate_splits` leaves every split some."""
    tl.static_assert(_GRAIN % STREAM == 0)
    grains = to_int64((count + _GRAIN - 1) // _GRAIN)
    begin = (grains * split // splits).to(tl.int32) * _GRAIN
    end = tl.minimum((grains * (split + 1) // splits).to(tl.int32) * _GRAIN, count)
    tl.assume(begin < end)  # a path around the loop makes ptxas serialise every wgmma in it
    return begin, end


@triton.jit
def products(
    anchors: Matrix,
    rows: tl.tensor,
    candidates: Matrix,
    others: tl.tensor,
    batch: tl.tensor,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`anchors[rows] @ candidates[others].T`, for rows too wide to hold."""
    total = tl.zeros((rows.shape[0], others.shape[0]), tl.float32)
    for first in range(0, anchors.columns, WIDTH):
        columns = first + tl.arange(0, WIDTH)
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
def online_softmax(row_max: tl.tensor, sumexp: tl.tensor, scores: tl.tensor, scale: tl.tensor) -> Any:
    """A step of the online softmax: the new peak and mass, the tile's terms, and the old terms' decay.

    A NaN is lost to the peak, but reaches the mass.
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    terms = tl.exp2((scores - new_max[:, None]) * scale)
    decay = tl.exp2((row_max - new_max) * scale)
    return new_max, sumexp * decay + tl.sum(terms, 1), terms, decay


@triton.jit
def empty_sum(ROWS: tl.constexpr, OUT: tl.constexpr, dtype: tl.constexpr) -> Any:
    """The `total` and `unit` that `accumulate` starts from, for tiles of this dtype."""
    unit: tl.constexpr = 2.0**-120 if dtype == tl.float16 else 1.0
    return tl.zeros((ROWS, OUT), tl.float32), tl.full((ROWS,), unit, tl.float32)


@triton.jit
def accumulate(
    total: tl.tensor, unit: tl.tensor, weights: tl.tensor, tile: tl.tensor, PRECISION: tl.constexpr
) -> Any:
    """Adds `weights @ tile` to the sum `total * unit[:, None]`.

    A gradient's weights may lie far below float16's range, or above it under GradScaler. So each row counts
    in a unit of its own: the power of two that puts its largest weight so far between 2^14 and 2^15.
    """
    if tile.dtype == tl.float16:
        exponent = tl.max(tl.abs(weights), 1).to(tl.int32, bitcast=True) & 0x7F800000
        new_max = tl.maximum(unit, exponent.to(tl.float32, bitcast=True) * 2.0**-14)
        inverse = 1.0 / new_max
        total *= (unit * inverse)[:, None]
        weights *= inverse[:, None]
        unit = new_max
    return dot(round_to(weights, tile.dtype), tile, total, PRECISION), unit
