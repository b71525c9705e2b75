"""CLIP's loss: cross-entropy of queries over keys and of keys over queries, from the same tiles."""

from collections.abc import Sequence

from torch import Tensor

from tilefuse.backends.tuning.designs import Cost, Problem, designs
from tilefuse.kernels import registers_backward, slabs_forward, softmax_designs
from tilefuse.kernels.contrastive import batch_losses
from tilefuse.kernels.contrastive_gradients import slab_unit, weighted, write_pair_gradients
from tilefuse.kernels.derivatives import Derivative, both_cosine_softmaxes, both_softmaxes, shares_exponential
from tilefuse.kernels.slabs_backward import SlabGradients
from tilefuse.kernels.softmax_tiles import LogitScale, Skip, Statistics
from tilefuse.kernels.tiles import Matrix, Scalar
from tilefuse.kernels.unit_rows import empty_units, normalize_into
from tilefuse.utils.dtypes import empty_float32

_OWN_PARTNER = Skip(span=1)


@designs("symmetric_info_nce")
def _designs(problem: Problem) -> dict[str, Cost]:
    count, width = problem.sizes
    return softmax_designs.costs(problem, count, count, width, gradients=2)


def keeps_scores(query: Tensor) -> bool:
    return softmax_designs.keeps(_designs(query, *query.shape)[0])


def forward(
    query: Tensor,
    key: Tensor,
    temperature: Scalar,
    inverse: bool,
    normalize: bool,
    reduction: str,
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    count, scale, units = query.shape[0], _scale(temperature, inverse), None
    rows: Sequence[Tensor] = query, key
    if normalize:
        units = empty_units(query, 2, count)
        rows = units.unbind()
        normalize_into((query, key), rows)
    positives, kept = empty_float32(query, count), empty_float32(query, count, count) if keep else None
    diagonal = Statistics(positives, 0, count, count)
    partials = slabs_forward.logsumexp(
        rows[0], rows[1], scale, _OWN_PARTNER, kept=kept, positives=diagonal, columns_too=True
    )
    factor = None if reduction == "none" else 1 / count if reduction == "mean" else 1.0
    cosines = normalize and shares_exponential(query)
    return *batch_losses(positives, *partials, scale, factor, cosines), units, kept


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    temperature: Scalar,
    statistics: Tensor,
    units: Tensor | None,
    kept: Tensor | None,
    inverse: bool,
    normalize: bool,
    reduction: str,
    keep: bool,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    count, scale = query.shape[0], _scale(temperature, inverse)
    if reduction == "none":
        statistics = weighted(statistics.unflatten(1, (2, -1)), grad)
    statistics = statistics.contiguous()
    by_query, by_key = (
        Statistics(statistics, 0, count, 2 * count),
        Statistics(statistics, count, count, 2 * count),
    )
    queries, keys = (query, key) if units is None else units.unbind()
    function = both_cosine_softmaxes if normalize and shares_exponential(query) else both_softmaxes
    wanted = needs[0] or needs[2], needs[1]

    sums: Sequence[Tensor | None]
    design = softmax_designs.best(_designs(query, *query.shape), keep)
    if design.endswith("registers"):
        derivative = Derivative(function, (by_query, by_key), _OWN_PARTNER)
        transposed = Derivative(function, (by_key, by_query), _OWN_PARTNER) if wanted[1] else None
        sums = registers_backward.partial_gradients(queries, keys, scale, derivative, transposed, kept)
        sums = sums if wanted[1] else (sums[0], None)
    else:
        unit = slab_unit(query, statistics)
        by_slab = SlabGradients(queries, keys, scale, wanted, kept=kept, unit=unit, hybrid=design == "hybrid")
        for slab in by_slab.slabs():
            by_slab.add(
                slab, Derivative(function, (slab.statistics(by_query), by_key), slab.skip(_OWN_PARTNER))
            )
        sums = by_slab.finish()

    gradients = [query.new_empty(query.shape) if needed else None for needed in needs[:2]]
    grad_temperature = write_pair_gradients(
        gradients,
        (query, key),
        sums,
        Matrix(statistics[2], count, 2, 1, count, 0),
        scale,
        normalize=normalize,
        needs_scale=needs[2],
        grad=None if reduction == "none" else grad,
        factor=0.5 / count if reduction == "mean" else 0.5,
    )
    return *gradients, grad_temperature


def _scale(temperature: Scalar, inverse: bool) -> LogitScale:
    return LogitScale(None, temperature) if inverse else LogitScale(temperature)
