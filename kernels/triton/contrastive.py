"""What NT-Xent and InfoNCE do to each row, after a softmax over the negatives alone.

The positive stays out of that softmax. With `odds`, the negatives' probability over the positive's, the loss
is log1p(odds) and its slope odds / (1 + odds), the chance of a miss: neither cancels when it is near 0.

A row's three statistics are its peak, that chance divided by its mass, and that chance.
"""

from typing import Any

from torch import Tensor

import triton
import triton.language as tl
from tilefuse.dtypes import empty_float32
from tilefuse.kernels import softmax
from tilefuse.kernels.launch import block_size, ceil_div, launch
from tilefuse.kernels.softmax import Partials, merge
from tilefuse.kernels.softmax_backward import PEAKLESS_SCALE
from tilefuse.kernels.softmax_tiles import LOG2_E, diagonal, exponent_scale, product_step, products
from tilefuse.kernels.tiles import (
    Matrix,
    Scalar,
    block_range,
    load,
    load_scalar,
    matrix,
    optional_matrix,
    round_to,
    store,
    to_int64,
)
from tilefuse.kernels.unit_rows import before_normalizing, launch_on_rows, load_units


def write_losses(
    losses: Tensor,
    partials: Partials,
    anchors: Tensor,
    partners: Tensor,
    temperature: Scalar,
    *,
    shift: int = 0,
    swap: int = 0,
    cosines: bool = False,
    mean_negative: Tensor | None = None,
) -> Tensor:
    """Fills `losses`, and `mean_negative` if the parts have readouts. Returns the statistics (3, rows).

    Anchor i's positive is row `((i + shift) % rows) ^ swap` of `partners`. `cosines` is that of `pull`.
    """
    statistics = empty_float32(anchors, 3, partials.rows)
    launch(
        _loss_kernel,
        lambda settings: (ceil_div(partials.rows, settings["ROWS"]),),
        softmax.MERGE,
        matrix(anchors),
        matrix(partners),
        partials,
        temperature,
        losses,
        statistics,
        mean_negative,
        0 if mean_negative is None else mean_negative.shape[1],
        shift,
        SWAP=swap,
        COSINES=cosines,
        WIDTH=product_step(anchors.dtype, anchors.shape[1]),
        OUT=block_size(partials.channels, 64),
    )
    return statistics


def weigh(statistics: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The peaks, and the other two statistics times the losses' gradients. Each is contiguous."""
    statistics = statistics.contiguous()
    weights, misses = (statistics[1:] * grad).contiguous()
    return statistics[0], weights, misses


def write_pair_gradients(
    gradients: tuple[Tensor, Tensor],
    pair: tuple[Tensor, Tensor],
    pulls: tuple[Tensor, Tensor | None],
    misses: Tensor,
    temperature: Scalar,
    normalize: bool,
    factor: float = 1.0,
) -> Tensor:
    """Fills the gradients of the queries and keys. Returns terms whose sum is the temperature's.

    Args:
        pulls: the negatives' weighted sums for the queries and for the keys, (splits, B, D) each. Or, where
            the keys pick nothing, the queries' mean negatives (1, B, D) and None.
        misses: (B, 2) or (B, 1), the chances of a miss times the losses' gradients.
        factor: multiplies every gradient.
    """
    count, width = pair[0].shape
    slopes = empty_float32(pair[0], count)
    launch_on_rows(
        _pair_gradient_kernel,
        count,
        width,
        *map(matrix, pair),
        matrix(pulls[0]),
        optional_matrix(pulls[1]),
        len(pulls[0]),
        matrix(misses),
        temperature,
        factor,
        *map(matrix, gradients),
        slopes,
        NORMALIZE=normalize,
    )
    return slopes


def negatives_gradient(negatives: Tensor, pulls: Tensor, temperature: Scalar, normalize: bool) -> Tensor:
    """From the queries' weighted sums (splits, K, D)."""
    gradient = negatives.new_empty(negatives.shape)
    arguments = matrix(negatives), matrix(pulls), len(pulls), temperature, matrix(gradient)
    launch_on_rows(_negatives_gradient_kernel, *negatives.shape, *arguments, NORMALIZE=normalize)
    return gradient


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    rounded = 1.0 + x
    return tl.where(rounded == 1.0, x, tl.log(rounded) * (x / (rounded - 1.0)))


@triton.jit
def _loss_kernel(
    anchors: Matrix,
    partners: Matrix,
    partials: Partials,
    temperature: tl.tensor,
    losses: tl.tensor,
    statistics: tl.tensor,
    mean_negative: tl.tensor,
    width: int,
    shift: int,
    SWAP: tl.constexpr,
    COSINES: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    OUT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    rows = block_range(tl.program_id(0), ROWS)
    scale = exponent_scale(temperature)
    row_max, sumexp = merge(partials, rows, scale, mean_negative, width, 0.0, OUT)
    own = ((rows + shift) % partials.rows) ^ SWAP
    positive = diagonal(products(anchors, rows, partners, own, 0, WIDTH, PRECISION))
    positive = tl.where(positive == float("inf"), float("nan"), positive)  # as in a softmax

    # Past 2^64 the 1 in 1 + odds is lost, and the rest of the exponent adds to the loss as it is.
    exponent = (row_max - positive) * scale
    odds = sumexp * tl.exp2(tl.where(exponent > 64.0, 64.0, exponent))
    loss = _log1p(odds) + tl.maximum(exponent - 64.0, 0.0) / LOG2_E
    miss = odds / (1.0 + odds)
    share = miss / sumexp
    if COSINES and scale <= PEAKLESS_SCALE:
        share *= tl.exp2(-row_max * scale)
        row_max = tl.zeros_like(row_max)

    inside = rows < partials.rows
    tl.store(losses + rows, loss, mask=inside)
    tl.store(statistics + rows, row_max, mask=inside)
    tl.store(statistics + to_int64(partials.rows) + rows, tl.where(sumexp == 0, 0.0, share), mask=inside)
    tl.store(statistics + to_int64(partials.rows) * 2 + rows, miss, mask=inside)


@triton.jit
def _sum_of_splits(pulls: Matrix, splits: int, rows: tl.tensor, columns: tl.tensor) -> Any:
    total = load(pulls, rows, columns)
    for split in range(1, splits):
        total += load(pulls, rows, columns, split)
    return total


@triton.jit
def _pair_gradient_kernel(
    queries: Matrix,
    keys: Matrix,
    query_pulls: Matrix,
    key_pulls: Matrix,  # or None
    splits: int,
    misses: Matrix,
    temperature: tl.tensor,
    factor: float,
    query_gradients: Matrix,
    key_gradients: Matrix,
    slopes: tl.tensor,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    rows, columns = block_range(tl.program_id(0), ROWS), tl.arange(0, WIDTH)
    query, query_length = load_units(queries, rows, columns, NORMALIZE)
    key, key_length = load_units(keys, rows, columns, NORMALIZE)
    # The pulls are sums of rounded rows, and these are subtracted from them.
    seen_query = round_to(query, queries.data.dtype.element_ty).to(tl.float32)
    seen_key = round_to(key, keys.data.dtype.element_ty).to(tl.float32)
    miss = tl.sum(load(misses, rows, tl.arange(0, 2)), 1, keep_dims=True)

    on_query = _sum_of_splits(query_pulls, splits, rows, columns)
    if key_pulls is None:
        on_query, on_key = miss * (on_query - seen_key), -miss * seen_query
        slope = tl.sum(on_query * seen_query, 1)
    else:
        on_query -= miss * seen_key
        on_key = _sum_of_splits(key_pulls, splits, rows, columns) - miss * seen_query
        slope = tl.sum(on_query * seen_query + on_key * seen_key, 1) / 2  # a score is in two rows' sums

    divisor = load_scalar(temperature)
    scale = factor / divisor
    store(
        query_gradients, rows, columns, before_normalizing(on_query, query, query_length, NORMALIZE) * scale
    )
    store(key_gradients, rows, columns, before_normalizing(on_key, key, key_length, NORMALIZE) * scale)
    tl.store(slopes + rows, -slope * scale / divisor, mask=rows < queries.rows)


@triton.jit
def _negatives_gradient_kernel(
    negatives: Matrix,
    pulls: Matrix,
    splits: int,
    temperature: tl.tensor,
    gradients: Matrix,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    rows, columns = block_range(tl.program_id(0), ROWS), tl.arange(0, WIDTH)
    units, length = load_units(negatives, rows, columns, NORMALIZE)
    gradient = before_normalizing(_sum_of_splits(pulls, splits, rows, columns), units, length, NORMALIZE)
    store(gradients, rows, columns, gradient / load_scalar(temperature))
