"""A softmax in the slab design. Each tile writes partial statistics of its rows, and of its columns too."""

from typing import Any

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.derivatives import UNSHIFTED_SCALE, Derivative, exponentials
from tilefuse.kernels.launch import ceil_div
from tilefuse.kernels.matmul import matmul_into
from tilefuse.kernels.partials import Partials, merge_into
from tilefuse.kernels.slabs import Slab, beside, for_each_tile, is_exact, slabs, tile_shape
from tilefuse.kernels.slabs_backward import write_derivatives
from tilefuse.kernels.softmax_tiles import (
    LOG2_E,
    LOWEST,
    LogitScale,
    Skip,
    Statistics,
    load_statistic,
    mask_tile,
    store_positives,
)
from tilefuse.kernels.tiles import Scalar, load_scalar, matrix, store, to_int64
from tilefuse.utils.dtypes import empty_float32

FLOAT16_FACTOR = 2.0**15  # lifts small exponentials out of float16's subnormal numbers


def logsumexp(
    anchors: Tensor,
    candidates: Tensor,
    scale: LogitScale,
    skip: Skip | None,
    *,
    kept: Tensor | None = None,
    positives: Statistics | None = None,
    columns_too: bool = False,
) -> tuple[Partials, Partials | None]:
    """The statistics of each row of the scores (M, N) and, with `columns_too`, of each column.

    `kept` gets the scores, and `positives` those that `skip` hides.
    """
    count, merged = len(anchors), None
    by_column: Partials | None = None
    # Exact float32 is cut as in the backward pass, so that cuBLAS gives the same bits there. Otherwise only
    # the partials take memory: 8 bytes for each row of a tile, and as many for each column.
    height, length = tile_shape(Slab(anchors, candidates, kept))
    bytes_per_score = 8 if kept is None and is_exact(anchors) else 8 / length + columns_too * 8 / height
    for slab in slabs(anchors, candidates, bytes_per_score, kept):
        own_positives = positives and slab.statistics(positives)
        rows, columns = _tile_partials(slab, scale, skip, own_positives, columns_too)
        if slab.rows is None:
            return rows, columns
        merged = merged or empty_partials(anchors, 1, count)
        merge_into(slab.statistics(_as_statistics(merged)), rows, scale)
        if columns is not None:
            earlier, by_column = by_column, empty_partials(anchors, 1, columns.rows)
            merge_into(_as_statistics(by_column), columns, scale, earlier=earlier)
        del rows, columns  # before the next slab's are made
    assert merged is not None
    return merged, by_column


def softmax(
    anchors: Tensor,
    candidates: Tensor,
    values: Tensor,
    scale: LogitScale,
    skip: Skip | None = None,
    kept: Tensor | None = None,
) -> Partials:
    """`softmax(anchors @ candidates.T * scale) @ values`, of matrices or of batches, as one split."""
    shape, channels = anchors.shape[:-1], values.shape[-1]
    statistics, readouts = empty_float32(anchors, 2, *shape), empty_float32(anchors, *shape, channels)
    whole = Statistics(statistics, 0, shape[-1], shape.numel(), shape[-1])
    factor = FLOAT16_FACTOR if anchors.dtype == torch.float16 else 1.0

    def read_out(slab: Slab) -> None:
        if slab.kept is None:
            slab = slab._replace(kept=slab.empty(torch.float32))
        partials, _ = _tile_partials(slab, scale, skip, None, columns_too=False)
        slab_statistics = slab.statistics(whole)
        merge_into(slab_statistics._replace(rows=partials.rows), partials, scale)
        derivative = Derivative(_exponentials, (slab_statistics, (factor,)), slab.skip(skip))
        terms = write_derivatives(slab, slab.kept, scale, derivative)
        matmul_into(slab.of_anchors(readouts), terms, slab.of_candidates(values))

    for slab in slabs(anchors, candidates, beside(kept, 4 * (kept is None) + anchors.itemsize), kept):
        read_out(slab)
    # Divided last, so that the largest term is multiplied unrounded.
    sumexp = statistics[1, ..., None]
    readouts /= sumexp if factor == 1 else sumexp * factor
    return Partials(statistics, readouts, 1, shape.numel(), channels)


def cosine_softmax(anchors: Tensor, candidates: Tensor, temperature: float, skip: Skip | None) -> Partials:
    """`softmax` of unit rows, whose values are the candidates, where `is_bounded` holds.

    The exponentials need no maximum, so the tiles write them at once, and no float32 scores reach memory.
    """
    count, width, scale = *anchors.shape, LogitScale(temperature)
    merged, readouts = empty_partials(anchors, 1, count), empty_float32(anchors, count, width)

    def read_out(slab: Slab) -> None:
        splits = ceil_div(len(candidates), tile_shape(slab)[1])
        partials, terms = empty_partials(anchors, splits, len(slab.anchors)), slab.empty(anchors.dtype)
        for_each_tile(_unshifted_epilogue, (partials, matrix(terms)), slab, scale, skip)
        merge_into(slab.statistics(_as_statistics(merged)), partials, scale)
        matmul_into(slab.of_anchors(readouts), terms, candidates)

    for slab in slabs(anchors, candidates, 8 if is_exact(anchors) else anchors.itemsize):
        read_out(slab)
    row_max, sumexp = merged.statistics[0, :, :, None]
    readouts /= (row_max / temperature).exp_().mul_(sumexp)
    return Partials(merged.statistics, readouts, 1, count, width)


def is_bounded(cosines: Tensor, temperature: Scalar) -> bool:
    """Whether the host knows that `exp(cosine / temperature)` is far inside the dtype's range."""
    if isinstance(temperature, Tensor) or cosines.dtype == torch.float16:
        return False
    return LOG2_E.value / temperature <= UNSHIFTED_SCALE.value


def empty_partials(like: Tensor, splits: int, rows: int) -> Partials:
    return Partials(empty_float32(like, splits, 2, rows), None, splits, rows)


def _as_statistics(merged: Partials) -> Statistics:
    return Statistics(merged.statistics, 0, merged.rows, merged.rows)


def _tile_partials(
    slab: Slab, scale: LogitScale, skip: Skip | None, positives: Statistics | None, columns_too: bool
) -> tuple[Partials, Partials | None]:
    """A split is a column of tiles for the rows' statistics, and a row of tiles for the columns'."""
    (height, length), anchors, count = tile_shape(slab), slab.anchors, slab.candidates.shape[-2]
    rows = empty_partials(anchors, ceil_div(count, length), anchors.shape[:-1].numel())
    columns = empty_partials(anchors, ceil_div(len(anchors), height), count) if columns_too else None
    for_each_tile(_logsumexp_epilogue, (rows, positives, columns), slab, scale, skip)
    return rows, columns


@triton.jit
def store_partial(
    partials: Partials,
    split: tl.tensor,
    indices: tl.tensor,
    inside: tl.tensor,
    scores: tl.tensor,
    scale: tl.tensor,
    AXIS: tl.constexpr,
) -> Any:
    """Returns the maxima along AXIS, and the exponentials below them."""
    tile_max = tl.maximum(tl.max(scores, AXIS), LOWEST)
    terms = tl.exp2((scores - tl.expand_dims(tile_max, AXIS)) * scale)
    pointers = partials.statistics + to_int64(split) * 2 * partials.rows + indices
    tl.store(pointers, tile_max, mask=inside)
    tl.store(pointers + partials.rows, tl.sum(terms, AXIS), mask=inside)
    return tile_max, terms


@triton.jit
def _logsumexp_epilogue(
    scores: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    batch: tl.tensor,
    anchors: int,
    candidates: int,
    scale: tl.tensor,
    skip: Skip,
    arguments: tl.tuple,
) -> None:
    """The arguments are the rows' `Partials`, the positives or None, and the columns' `Partials` or None."""
    height: tl.constexpr = scores.shape[0]
    length: tl.constexpr = scores.shape[1]
    rows, columns = top + tl.arange(0, height), left + tl.arange(0, length)
    if arguments[1] is not None:
        store_positives(arguments[1], scores, top, left, skip)
    scores = mask_tile(scores, float("-inf"), top, left, candidates, skip)
    store_partial(
        arguments[0], left // length, to_int64(batch) * anchors + rows, rows < anchors, scores, scale, 1
    )
    if arguments[2] is not None:
        if top + height > anchors:
            scores = tl.where((rows < anchors)[:, None], scores, float("-inf"))
        store_partial(arguments[2], top // height, columns, columns < candidates, scores, scale, 0)


# fmt: off
@triton.jit
def _unshifted_epilogue(scores: tl.tensor, top: tl.tensor, left: tl.tensor, batch: tl.tensor, anchors: int,
                        candidates: int, scale: tl.tensor, skip: Skip, arguments: tl.tuple) -> None:
    """The arguments are the rows' `Partials`, and a matrix for the exponentials."""
    rows, columns = top + tl.arange(0, scores.shape[0]), left + tl.arange(0, scores.shape[1])
    scores = mask_tile(scores, float("-inf"), top, left, candidates, skip)
    split = left // scores.shape[1]
    row_max, terms = store_partial(arguments[0], split, rows, rows < anchors, scores, scale, 1)
    store(arguments[1], rows, columns, terms * tl.exp2(row_max * scale)[:, None])


@triton.jit
def _exponentials(scores: tl.tensor, rows: tl.tensor, columns: tl.tensor, batch: tl.tensor, scale: tl.tensor,
                  arguments: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    """A softmax's numerators, in the form of a `Derivative`. It takes the statistics and a factor."""
    row_max = load_statistic(arguments[0], 0, rows[:, None], batch)
    return exponentials(scores, row_max, scale) * load_scalar(arguments[1][0])
# fmt: on
