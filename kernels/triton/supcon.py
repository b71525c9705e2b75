"""The supervised contrastive loss: a softmax of the unit rows over themselves. Tiles compare the labels.

Where every row is an anchor the scores are symmetric, and going backward one product gives the gradient. A
rank's rows against all ranks' take two.
"""

from collections.abc import Sequence

from torch import Tensor

import triton
import triton.language as tl
from tilefuse.backends.tuning.designs import Cost, Problem, designs
from tilefuse.kernels import registers_backward, softmax_designs
from tilefuse.kernels.contrastive_gradients import row_gradients, slab_unit, weighted
from tilefuse.kernels.derivatives import Derivative, exponentials
from tilefuse.kernels.launch import ceil_div, launch
from tilefuse.kernels.partials import MERGE, Partials, merge_statistics
from tilefuse.kernels.slabs import Slab, for_each_tile, is_exact, slabs, tile_shape
from tilefuse.kernels.slabs_backward import SlabGradients
from tilefuse.kernels.slabs_forward import empty_partials, store_partial
from tilefuse.kernels.softmax_tiles import (
    LOG2_E,
    LogitScale,
    Skip,
    Statistics,
    load_statistic,
    log2_scale,
    mask_tile,
    store_statistics,
)
from tilefuse.kernels.tiles import Scalar, block_range
from tilefuse.kernels.unit_rows import unit_copies
from tilefuse.utils.dtypes import empty_float32


@designs("supcon")
def _designs(problem: Problem) -> dict[str, Cost]:
    """Of the backward pass, where every row is an anchor."""
    count, width = problem.sizes
    costs = softmax_designs.costs(problem, count, count, width, gradients=1)
    return {name: cost for name, cost in costs.items() if not softmax_designs.keeps(name)}


def forward(
    features: Tensor, labels: Tensor, temperature: Scalar, start: int, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    (units,), scale = unit_copies(features), LogitScale(temperature)
    losses, statistics = empty_float32(features, count), empty_float32(features, 4, count)
    own_labels, all_labels = _label_arrays(labels, start, count)

    def add(slab: Slab) -> None:
        rows, splits = len(slab.anchors), ceil_div(len(units), tile_shape(slab)[1])
        softmax = empty_partials(units, splits, rows)
        positives = Statistics(empty_float32(units, splits, 2, rows), 0, rows, rows, 2 * rows)
        arguments = softmax, positives, slab.statistics(own_labels), all_labels
        for_each_tile(_epilogue, arguments, slab, scale, Skip(1, anchor_start=start), heavy=True)
        launch(
            _loss_kernel,
            lambda settings: (ceil_div(rows, settings["BLOCK_M"]),),
            MERGE,
            softmax,
            positives,
            scale,
            slab.of_anchors(losses),
            slab.statistics(Statistics(statistics, 0, count, count)),
        )

    # Exact float32 is cut as in the backward pass, so that cuBLAS gives the same bits there.
    for slab in slabs(units[start : start + count], units, 8 if is_exact(units) else 1 / 4):
        add(slab)
    return losses, statistics, units


def backward(
    grad: Tensor,
    features: Tensor,
    labels: Tensor,
    temperature: Scalar,
    statistics: Tensor,
    units: Tensor,
    start: int,
    needs: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None]:
    count, scale, skip = len(grad), LogitScale(temperature), Skip(1, anchor_start=start)
    statistics, symmetric = weighted(statistics, grad), count == len(units)
    by_anchor = Statistics(statistics, 0, count, count)
    own_labels, all_labels = _label_arrays(labels, start, count)
    by_column = by_anchor if symmetric else None

    sums: Tensor | None
    if symmetric and _designs(features, *features.shape)[0] == "registers":
        derivative = Derivative(_derivative, (by_anchor, own_labels, all_labels, by_column), skip)
        (sums,) = registers_backward.partial_gradients(units, units, scale, derivative)
    else:
        anchors, unit = units[start : start + count], slab_unit(units, statistics)
        by_slab = SlabGradients(anchors, units, scale, (True, not symmetric), unit=unit)
        for slab in by_slab.slabs():
            arguments = slab.statistics(by_anchor), slab.statistics(own_labels), all_labels, by_column
            by_slab.add(slab, Derivative(_derivative, arguments, slab.skip(skip), heavy=True))
        sums, candidate_sums = by_slab.finish()
        assert sums is not None
        if candidate_sums is not None:
            candidate_sums[start : start + count] += sums
            sums = candidate_sums

    slopes = empty_float32(features, len(features)) if needs[1] else None
    (gradient,) = row_gradients([features], [sums], scale, normalize=True, slopes=slopes)
    # Each score is in two rows' sums.
    return gradient if needs[0] else None, None if slopes is None else slopes.sum() / 2


def _label_arrays(labels: Tensor, start: int, count: int) -> tuple[Statistics, Statistics]:
    """The anchors' labels and all the rows', as the kernels index them."""
    labels = labels.contiguous()
    return Statistics(labels, start, count, 0), Statistics(labels, 0, len(labels), 0)


@triton.jit
def _same_label(rows: tl.tensor, row_labels: Statistics, columns: tl.tensor, labels: Statistics) -> tl.tensor:
    return load_statistic(row_labels, 0, rows[:, None]) == load_statistic(labels, 0, columns[None, :])


# fmt: off
@triton.jit
def _epilogue(scores: tl.tensor, top: tl.tensor, left: tl.tensor, batch: tl.tensor, anchors: int,
              candidates: int, scale: tl.tensor, skip: Skip, arguments: tl.tuple) -> None:
    """The arguments are the partials of the softmax and of the positives, and the two arrays of labels."""
    rows, columns = top + tl.arange(0, scores.shape[0]), left + tl.arange(0, scores.shape[1])
    scores, split = mask_tile(scores, float("-inf"), top, left, candidates, skip), left // scores.shape[1]
    positive = _same_label(rows, arguments[2], columns, arguments[3]) & (scores != float("-inf"))
    sums = tl.sum(tl.where(positive, scores, 0.0), 1), tl.sum(positive.to(tl.float32), 1)
    store_statistics(arguments[1], rows, sums, split)
    store_partial(arguments[0], split, rows, rows < anchors, scores, scale, 1)


@triton.jit
def _softmax_minus_target(scores: tl.tensor, positive: tl.tensor, statistics: Statistics, indices: tl.tensor,
                          scale: tl.tensor) -> tl.tensor:
    row_max, weight = load_statistic(statistics, 0, indices), load_statistic(statistics, 1, indices)
    target = tl.where(positive, load_statistic(statistics, 3, indices), 0.0)
    return exponentials(scores, row_max, scale) * weight - target


@triton.jit
def _derivative(scores: tl.tensor, rows: tl.tensor, columns: tl.tensor, batch: tl.tensor, scale: tl.tensor,
                arguments: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    """The arguments are the rows' statistics, both arrays of labels, and the columns' or None."""
    positive = _same_label(rows, arguments[1], columns, arguments[2])
    derivatives = _softmax_minus_target(scores, positive, arguments[0], rows[:, None], scale)
    if arguments[3] is not None:
        derivatives += _softmax_minus_target(scores, positive, arguments[3], columns[None, :], scale)
    return derivatives
# fmt: on


@triton.jit
def _loss_kernel(
    softmax: Partials,
    positives: Statistics,  # for each split, the sum of the positives' scores and their number
    logit_scale: LogitScale,
    losses: tl.tensor,
    statistics: Statistics,
    BLOCK_M: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    rows, scale = block_range(tl.program_id(0), BLOCK_M), log2_scale(logit_scale)
    row_max, sumexp = merge_statistics(softmax, rows, scale, SPLITS)
    total, count = tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    for first in range(0, softmax.splits, SPLITS):
        splits = first + tl.arange(0, SPLITS)[:, None]
        indices = tl.where(splits < softmax.splits, rows[None, :], positives.rows)  # past the end loads 0
        total += tl.sum(load_statistic(positives, 0, indices, splits), 0)
        count += tl.sum(load_statistic(positives, 1, indices, splits), 0)
    found = count > 0
    loss = (row_max - tl.div_rn(total, count)) * (scale / LOG2_E) + tl.log(sumexp)
    tl.store(losses + rows, tl.where(found, loss, 0.0), mask=rows < softmax.rows)
    weight, target = tl.where(found, 1.0 / sumexp, 0.0), tl.where(found, 1.0 / count, 0.0)
    store_statistics(statistics, rows, (row_max, weight, found.to(tl.float32), target))
