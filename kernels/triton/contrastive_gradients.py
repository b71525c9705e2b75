"""The last step of a contrastive backward pass: the positives' terms, the scale, and the normalisation.

It starts from each row's sum over its negatives, `derivatives @ candidates`, as partials (splits, rows, D) or
whole (rows, D).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.slabs_backward import float16_unit
from tilefuse.kernels.softmax_tiles import LogitScale
from tilefuse.kernels.tiles import (
    Matrix,
    block_range,
    load,
    load_scalar,
    matrix,
    optional_matrix,
    round_to,
    store,
)
from tilefuse.kernels.unit_rows import before_normalizing, launch_on_rows, load_units
from tilefuse.utils.dtypes import empty_float32


def weighted(statistics: Tensor, grad: Tensor) -> Tensor:
    """The statistics (3, ...), with the last two times each loss's gradient."""
    result = statistics.clone(memory_format=torch.contiguous_format)
    result[1:] *= grad
    return result


def slab_unit(like: Tensor, statistics: Tensor) -> Tensor | None:
    """For `SlabGradients`. A derivative is at most its row's 1 - p_pos plus its column's."""
    if like.dtype != torch.float16:
        return None
    return float16_unit(2 * torch.linalg.vector_norm(statistics[2], torch.inf))


def write_pair_gradients(
    gradients: Sequence[Tensor | None],
    pair: Sequence[Tensor],
    sums: Sequence[Tensor | None],
    p_negatives: Matrix,
    scale: LogitScale,
    *,
    normalize: bool,
    needs_scale: bool,
    from_mean: bool = False,
    grad: Tensor | None = None,
    factor: float = 1.0,
) -> Tensor | None:
    """Fills the gradients of the queries and the keys, and returns that of the scale.

    Args:
        sums: the queries' and the keys'. One that no gradient needs may be None; the scale's needs the first.
        p_negatives: (B, 1 or 2), each pair's 1 - p_pos in one direction or both.
        from_mean: the queries' sums are their mean negatives, which have yet to be weighted.
        grad, factor: multiply every gradient.
    """
    count, width = pair[0].shape
    slopes = empty_float32(pair[0], count) if needs_scale else None
    launch_on_rows(
        _pair_gradient_kernel,
        count,
        width,
        *map(matrix, pair),
        *map(optional_matrix, sums),
        *map(_splits, sums),
        p_negatives,
        scale,
        grad,
        factor,
        *map(optional_matrix, gradients),
        slopes,
        NORMALIZE=normalize,
        FROM_MEAN=from_mean,
    )
    return None if slopes is None else slopes.sum()


def row_gradients(
    sources: Sequence[Tensor],
    sums: Sequence[Tensor],
    scale: LogitScale,
    normalize: bool,
    *,
    grad: Tensor | None = None,
    factor: float = 1.0,
    slopes: Tensor | None = None,
) -> list[Tensor]:
    """The gradients of matrices of one width whose sums already have all their terms, in one launch.

    `grad` and `factor` multiply them. `slopes` gets the first matrix's terms of the scale's gradient.
    """
    gradients = [source.new_empty(source.shape) for source in sources]
    launch_on_rows(
        _row_gradient_kernel,
        max([len(source) for source in sources]),
        sources[0].shape[1],
        *[tuple(map(matrix, tensors)) for tensors in (sources, sums, gradients)],
        _splits(sums[0]),
        scale,
        grad,
        factor,
        slopes,
        NORMALIZE=normalize,
    )
    return gradients


def _splits(sums: Tensor | None) -> int:
    return sums.shape[0] if sums is not None and sums.ndim == 3 else 1


@triton.jit
def _total(sums: Matrix, splits: int, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    if sums is not None:
        for split in range(splits):
            total += load(sums, rows, columns, split)
    return total


@triton.jit
def _scaled(x: tl.tensor, scale: LogitScale) -> tl.tensor:
    if scale.temperature is None:
        result = x * load_scalar(scale.multiplier)
    else:
        result = x / load_scalar(scale.temperature)
    return result


@triton.jit
def _pair_gradient_kernel(
    queries: Matrix,
    keys: Matrix,
    query_sums: Matrix,  # or None, as are `key_sums`, `grad` and the three results
    key_sums: Matrix,
    query_splits: int,
    key_splits: int,
    p_negatives: Matrix,
    logit_scale: LogitScale,
    grad: tl.tensor,
    factor: tl.tensor,  # a number
    query_gradients: Matrix,
    key_gradients: Matrix,
    slopes: tl.tensor,  # the terms of the scale's gradient
    NORMALIZE: tl.constexpr,
    FROM_MEAN: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    rows, columns = block_range(tl.program_id(0), ROWS), tl.arange(0, WIDTH)
    query, query_length = load_units(queries, rows, columns, NORMALIZE)
    key, key_length = load_units(keys, rows, columns, NORMALIZE)
    # The sums are of rounded rows, and these are subtracted from them.
    rounded_query = round_to(query, queries.data.dtype.element_ty).to(tl.float32)
    rounded_key = round_to(key, keys.data.dtype.element_ty).to(tl.float32)
    p_negative = tl.sum(load(p_negatives, rows, tl.arange(0, 2)), 1, keep_dims=True)

    on_query = _total(query_sums, query_splits, rows, columns)
    on_query = p_negative * (on_query - rounded_key) if FROM_MEAN else on_query - p_negative * rounded_key
    on_key = _total(key_sums, key_splits, rows, columns) - p_negative * rounded_query

    outer = load_scalar(factor) if grad is None else load_scalar(factor) * tl.load(grad)
    inner = _scaled(outer, logit_scale)
    if query_gradients is not None:
        store(
            query_gradients,
            rows,
            columns,
            before_normalizing(on_query, query, query_length, NORMALIZE) * inner,
        )
    if key_gradients is not None:
        store(key_gradients, rows, columns, before_normalizing(on_key, key, key_length, NORMALIZE) * inner)
    if slopes is not None:
        slope = tl.sum(on_query * rounded_query, 1)  # sum(derivative * score) along the query's row
        if key_sums is not None:
            slope = (slope + tl.sum(on_key * rounded_key, 1)) / 2  # each score is in two rows' sums
        slope = slope * outer if logit_scale.temperature is None else -_scaled(slope * inner, logit_scale)
        tl.store(slopes + rows, slope, mask=rows < queries.rows)


@triton.jit
def _row_gradient_kernel(
    sources: tl.tuple,
    sums: tl.tuple,
    gradients: tl.tuple,
    splits: int,
    logit_scale: LogitScale,
    grad: tl.tensor,  # or None, as is `slopes`
    factor: tl.tensor,  # a number
    slopes: tl.tensor,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    rows, columns = block_range(tl.program_id(0), ROWS), tl.arange(0, WIDTH)
    outer = load_scalar(factor) if grad is None else load_scalar(factor) * tl.load(grad)
    inner = _scaled(outer, logit_scale)
    for index in tl.static_range(len(sources)):
        units, length = load_units(sources[index], rows, columns, NORMALIZE)
        total = _total(sums[index], splits, rows, columns)
        store(gradients[index], rows, columns, before_normalizing(total, units, length, NORMALIZE) * inner)
        if slopes is not None and index == 0:
            slope = tl.sum(total * round_to(units, sources[0].data.dtype.element_ty).to(tl.float32), 1)
            slope = slope * outer if logit_scale.temperature is None else -_scaled(slope * inner, logit_scale)
            tl.store(slopes + rows, slope, mask=rows < sources[0].rows)
