"""InfoNCE against given negatives.

A queue may change before the backward pass. So the forward pass can read out each query's mean negative, from
which the query's gradient follows. Negatives that need a gradient are saved, and then the slab design leaves
both gradients to the backward pass.
"""

from collections.abc import Sequence

from torch import Tensor

from tilefuse.backends.tuning.designs import Cost, Problem, designs
from tilefuse.kernels import registers_backward, registers_forward, slabs_forward, softmax_designs
from tilefuse.kernels.contrastive import query_losses
from tilefuse.kernels.contrastive_gradients import (
    row_gradients,
    slab_unit,
    weighted,
    write_pair_gradients,
)
from tilefuse.kernels.derivatives import Derivative, column_softmax, row_softmax
from tilefuse.kernels.registers import widest_result
from tilefuse.kernels.slabs import is_exact
from tilefuse.kernels.slabs_backward import SlabGradients
from tilefuse.kernels.softmax_tiles import LogitScale, Skip, Statistics
from tilefuse.kernels.tiles import Matrix, Scalar, matrix
from tilefuse.kernels.unit_rows import unit_copies
from tilefuse.utils.dtypes import empty_float32


@designs("info_nce")
def _designs(problem: Problem) -> dict[str, Cost]:
    """Where the negatives need a gradient."""
    queries, negatives, width = problem.sizes
    costs = softmax_designs.costs(problem, queries, negatives, width, gradients=2)
    listed = {name: cost for name, cost in costs.items() if name.endswith("slabs")}
    if "registers" in costs:  # the forward pass's readout saves one product
        listed["registers"] = Cost(1, costs["slabs"].flops, 0)
    return listed


def plan(query: Tensor, negatives: Tensor) -> tuple[bool, bool]:
    """`with_mean` and `keep`, for negatives that need a gradient."""
    design = _designs(query, len(query), *negatives.shape)[0]
    return design == "registers", softmax_designs.keeps(design)


def forward(
    query: Tensor,
    key: Tensor,
    negatives: Tensor,
    temperature: Scalar,
    skip_start: int,
    skip_span: int,
    normalize: bool,
    with_mean: bool,
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    (count, width), scale = query.shape, LogitScale(temperature)
    if normalize:
        query, key, negatives = unit_copies(query, key, negatives)
    skip = Skip(skip_span, anchor_start=skip_start) if skip_span else None
    kept = empty_float32(query, count, len(negatives)) if keep else None
    if _fits_registers(query) and not keep:
        candidates = matrix(negatives)
        values = candidates if with_mean else None
        partials = registers_forward.softmax(matrix(query), candidates, values, scale, skip=skip)
    elif with_mean and normalize and not keep and slabs_forward.is_bounded(query, temperature):
        partials = slabs_forward.cosine_softmax(query, negatives, float(temperature), skip)
    elif with_mean:
        partials = slabs_forward.softmax(query, negatives, negatives, scale, skip, kept)
    else:
        partials, _ = slabs_forward.logsumexp(query, negatives, scale, skip, kept=kept)
    mean_negative = empty_float32(query, count if with_mean else 0, width)
    return *query_losses(query, key, partials, scale, mean_negative), mean_negative, kept


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    negatives: Tensor | None,
    temperature: Scalar,
    statistics: Tensor,
    mean_negative: Tensor,
    kept: Tensor | None,
    skip_start: int,
    skip_span: int,
    normalize: bool,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    count, scale, statistics = len(query), LogitScale(temperature), weighted(statistics, grad)
    from_mean = len(mean_negative) > 0
    query_sums, grad_negatives = mean_negative if from_mean else None, None
    if needs[2]:
        assert negatives is not None
        queries, candidates = unit_copies(query, negatives) if normalize else (query, negatives)
        wanted = (needs[0] or needs[3]) and not from_mean, True
        whole = Statistics(statistics, 0, count, count)
        sums: Tensor | None
        if _fits_registers(queries) and kept is None and not wanted[0]:
            skip = Skip(skip_span, candidate_start=skip_start) if skip_span else None
            derivative = Derivative(column_softmax, (whole,), skip)
            (sums,) = registers_backward.partial_gradients(candidates, queries, scale, derivative)
        else:
            skip = Skip(skip_span, anchor_start=skip_start) if skip_span else None
            by_slab = SlabGradients(
                queries, candidates, scale, wanted, kept=kept, unit=slab_unit(query, statistics)
            )
            for slab in by_slab.slabs():
                by_slab.add(slab, Derivative(row_softmax, (slab.statistics(whole),), slab.skip(skip)))
            own_sums, sums = by_slab.finish()
            query_sums = query_sums if from_mean else own_sums
        assert sums is not None
        (grad_negatives,) = row_gradients([negatives], [sums], scale, normalize)

    gradients, grad_temperature = [query.new_empty(query.shape) if x else None for x in needs[:2]], None
    if needs[0] or needs[1] or needs[3]:
        grad_temperature = write_pair_gradients(
            gradients,
            (query, key),
            (query_sums, None),
            Matrix(statistics[2], count, 1, 1, 0, 0),
            scale,
            normalize=normalize,
            needs_scale=needs[3],
            from_mean=from_mean,
        )
    return *gradients, grad_negatives, grad_temperature


def _fits_registers(rows: Tensor) -> bool:
    return rows.shape[1] <= widest_result(rows.itemsize) and not is_exact(rows)
