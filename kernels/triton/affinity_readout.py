"""The affinity readout: attention whose values may be narrower than its features.

With probabilities p, a score's derivative is `p * (dp - delta) / temperature`, where `dp = grad . value` and
`delta = grad . readout`, as in flash attention. Saved per target: row_max and sumexp.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilefuse.backends.tuning.designs import Cost, Problem, designs
from tilefuse.kernels import (
    registers_backward,
    registers_forward,
    slabs_forward,
    softmax_designs,
)
from tilefuse.kernels.affinity_derivatives import (
    FLOAT16_FACTOR,
    by_loading,
    by_products,
    rows_from_readout,
    rows_from_slab,
)
from tilefuse.kernels.matmul import matmul_into
from tilefuse.kernels.partials import merge_into
from tilefuse.kernels.registers import widest_result
from tilefuse.kernels.slabs import Slab, is_exact
from tilefuse.kernels.slabs_backward import SlabGradients, float16_unit
from tilefuse.kernels.softmax_tiles import LogitScale, Statistics
from tilefuse.kernels.tiles import Scalar, matrix
from tilefuse.utils.dtypes import cast, empty_float32


@designs("affinity_readout")
def _designs(problem: Problem) -> dict[str, Cost]:
    batches, targets, references, width = problem.sizes
    costs = softmax_designs.costs(problem, batches * targets, references, width, gradients=2)
    costs.pop("kept_registers", None)
    # Half precision would keep its scores through the slab design's readout, which costs more than it saves.
    if not problem.exact:
        costs.pop("kept_slabs", None)
    return costs


def _ranked(reference: Tensor, target: Tensor) -> tuple[str, ...]:
    return _designs(target, *target.shape[:2], *reference.shape[1:])


def keeps_scores(reference: Tensor, target: Tensor) -> bool:
    return softmax_designs.keeps(_ranked(reference, target)[0])


def forward(reference: Tensor, target: Tensor, values: Tensor, temperature: Scalar) -> tuple[Tensor, Tensor]:
    scale, (batches, count, _), channels = LogitScale(temperature), target.shape, values.shape[2]
    if is_exact(target) or channels > widest_result(target.itemsize):
        partials = slabs_forward.softmax(target, reference, values, scale)
    else:
        partials = registers_forward.softmax(
            matrix(target), matrix(reference), matrix(values), scale, batches
        )
    if partials.splits == 1:
        return partials.readouts, partials.statistics
    readout, statistics = (
        empty_float32(target, batches, count, channels),
        empty_float32(target, 2, batches, count),
    )
    merge_into(Statistics(statistics, 0, partials.rows, partials.rows), partials, scale, readout)
    return readout, statistics


def forward_keeping(
    reference: Tensor, target: Tensor, values: Tensor, temperature: Scalar
) -> tuple[Tensor, Tensor]:
    statistics = empty_float32(target, 2 + reference.shape[1], *target.shape[:2])
    partials = slabs_forward.softmax(
        target, reference, values, LogitScale(temperature), kept=_kept(statistics)
    )
    statistics[:2] = partials.statistics
    return partials.readouts, statistics


def backward(
    grad: Tensor,
    reference: Tensor,
    target: Tensor,
    values: Tensor,
    temperature: Scalar,
    readout: Tensor,
    statistics: Tensor,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    scale, statistics, dtype = LogitScale(temperature), statistics.contiguous(), target.dtype
    (batches, count, _), kept, exact = target.shape, _kept(statistics), is_exact(target)
    rows = Statistics(empty_float32(target, 4, batches, count), 0, count, batches * count, count)
    if not exact:
        grad = rows_from_readout(rows, grad, readout, statistics, temperature, dtype)
    design = softmax_designs.best(_ranked(reference, target), kept is not None)

    grad_target: Tensor | None
    grad_reference: Tensor | None
    grad_values = empty_float32(values, *values.shape) if needs[2] else None
    if design == "registers" and tuple(needs) == (True, True, False, False):
        grad_target, grad_reference = results = [x.new_empty(x.shape) for x in (target, reference)]
        derivatives = by_products(rows, grad, values), by_products(rows, grad, values, transposed=True)
        registers_backward.gradients_into(results, target, reference, scale, *derivatives)
    else:
        by_slab = SlabGradients(
            target,
            reference,
            scale,
            (needs[1] or needs[3], needs[0]),
            kept=kept,
            unit=_slab_unit(grad, values, temperature),
            hybrid=design in ("hybrid", "registers"),
            rounded=not needs[3],
            extra_bytes=4 * exact + needs[2] * dtype.itemsize,
        )
        for slab in by_slab.slabs():
            _add_slab(by_slab, slab, rows, grad, values, grad_values)
        grad_target, grad_reference = by_slab.finish()

    grad_temperature = None
    if needs[3] and grad_target is not None:
        grad_temperature = -(grad_target * target).sum() / temperature
    if grad_values is not None and dtype == torch.float16:
        grad_values /= FLOAT16_FACTOR.value
    gradients = grad_reference, grad_target if needs[1] else None, grad_values
    return *[None if x is None else cast(x, dtype) for x in gradients], grad_temperature


def _add_slab(
    gradients: SlabGradients,
    slab: Slab,
    rows: Statistics,
    grad: Tensor,
    values: Tensor,
    grad_values: Tensor | None,
) -> None:
    rows, grad, values = slab.statistics(rows), slab.of_anchors(grad), slab.of_candidates(values)
    probabilities = None if grad_values is None else slab.empty(values.dtype)
    scores = slab.stored_scores()
    if scores is not None and is_exact(values):
        dp = matmul_into(slab.empty(torch.float32), grad, values.mT)
        rows_from_slab(rows, scores, dp, gradients.scale.temperature)
        gradients.add(slab, by_loading(rows, dp, probabilities), scores)
    else:
        gradients.add(slab, by_products(rows, grad, values, probabilities), scores)
    if grad_values is not None and probabilities is not None:
        slab.add_transposed(grad_values, probabilities, grad)


def _kept(statistics: Tensor) -> Tensor | None:
    """The scores (B, T, R), which lie after the two statistics if they were kept."""
    kinds, batches, count = statistics.shape
    return statistics[2:].view(batches, count, kinds - 2) if kinds > 2 else None


def _slab_unit(grad: Tensor, values: Tensor, temperature: Scalar) -> Tensor | None:
    if values.dtype != torch.float16:
        return None
    grad_norm, value_norm = (
        torch.linalg.vector_norm(x, dim=2, dtype=torch.float32).amax() for x in (grad, values)
    )
    return float16_unit(2 * grad_norm * value_norm / temperature)
