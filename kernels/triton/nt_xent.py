"""NT-Xent: one softmax of the unit rows over themselves, in which rows 2k and 2k + 1 skip each other.

The scores are symmetric, so going backward one product with the rows gives a row's gradient both as an anchor
and as a negative. That makes 6 N²D flops in all, or 4 if the scores are kept.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilefuse.backends.tuning.designs import Cost, Problem, designs
from tilefuse.kernels import registers_backward, registers_forward, slabs_forward, softmax_designs
from tilefuse.kernels.contrastive import batch_losses
from tilefuse.kernels.contrastive_gradients import slab_unit, weighted, write_pair_gradients
from tilefuse.kernels.derivatives import Derivative, both_cosine_softmaxes, both_softmaxes, shares_exponential
from tilefuse.kernels.slabs_backward import SlabGradients
from tilefuse.kernels.softmax_tiles import LogitScale, Skip, Statistics
from tilefuse.kernels.tiles import Matrix, Scalar, matrix
from tilefuse.kernels.unit_rows import empty_units, normalize_into
from tilefuse.utils.dtypes import empty_float32

_OWN_PAIR = Skip(span=2)


@designs("nt_xent")
def _designs(problem: Problem) -> dict[str, Cost]:
    count, width = problem.sizes
    return softmax_designs.costs(problem, count, count, width, gradients=1)


def keeps_scores(a: Tensor, b: Tensor | None) -> bool:
    count, width = a.shape
    return softmax_designs.keeps(_designs(a, count if b is None else 2 * count, width)[0])


def forward(
    a: Tensor, b: Tensor | None, temperature: Scalar, reduction: str, keep: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    count, scale = a.shape[0] * (1 if b is None else 2), LogitScale(temperature)
    units = empty_units(a, count)
    normalize_into(_halves(a) if b is None else (a, b), _halves(units))
    positives, kept = empty_float32(a, count), empty_float32(a, count, count) if keep else None
    paired = Statistics(positives, 0, count, count)
    if softmax_designs.best(_designs(a, count, a.shape[1]), keep) == "registers":
        rows = matrix(units)
        partials = registers_forward.softmax(rows, rows, None, scale, skip=_OWN_PAIR, positives=paired)
    else:
        partials, _ = slabs_forward.logsumexp(units, units, scale, _OWN_PAIR, kept=kept, positives=paired)
    factor = None if reduction == "none" else _factor(reduction, count)
    losses, statistics = batch_losses(positives, partials, None, scale, factor, cosines=shares_exponential(a))
    if reduction == "none" and b is not None:
        losses = torch.cat([losses[0::2], losses[1::2]])
    return losses, statistics, units, kept


def backward(
    grad: Tensor,
    a: Tensor,
    b: Tensor | None,
    temperature: Scalar,
    statistics: Tensor,
    units: Tensor,
    kept: Tensor | None,
    reduction: str,
    keep: bool,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    count, scale = units.shape[0], LogitScale(temperature)
    if reduction == "none":
        by_pair = grad.unflatten(0, (-1, 2)) if b is None else grad.unflatten(0, (2, -1)).T
        statistics = weighted(statistics.unflatten(1, (-1, 2)), by_pair)
    statistics = statistics.contiguous()
    whole = Statistics(statistics, 0, count, count)
    function = both_cosine_softmaxes if shares_exponential(a) else both_softmaxes

    sums: Tensor | None
    if softmax_designs.best(_designs(a, count, a.shape[1]), keep).endswith("registers"):
        derivative = Derivative(function, (whole, whole), _OWN_PAIR)
        (sums,) = registers_backward.partial_gradients(units, units, scale, derivative, kept=kept)
    else:
        by_slab = SlabGradients(units, units, scale, (True, False), kept=kept, unit=slab_unit(a, statistics))
        for slab in by_slab.slabs():
            arguments = slab.statistics(whole), whole
            by_slab.add(slab, Derivative(function, arguments, slab.skip(_OWN_PAIR)))
        sums, _ = by_slab.finish()
        assert sums is not None

    grad_a = a.new_empty(a.shape) if needs[0] else None
    grad_b = b.new_empty(b.shape) if b is not None and needs[1] else None
    grad_temperature = write_pair_gradients(
        _halves(grad_a) if b is None and grad_a is not None else (grad_a, grad_b),
        _halves(a) if b is None else (a, b),
        _halves(sums),
        Matrix(statistics[2], count // 2, 2, 2, 1, 0),
        scale,
        normalize=True,
        needs_scale=needs[2],
        grad=None if reduction == "none" else grad,
        factor=_factor(reduction, count),
    )
    return grad_a, grad_b, grad_temperature


def _factor(reduction: str, count: int) -> float:
    return 1 / count if reduction == "mean" else 1.0


def _halves(interleaved: Tensor) -> tuple[Tensor, ...]:
    """The even rows and the odd ones."""
    *batch, count, width = interleaved.shape
    return interleaved.view(*batch, count // 2, 2, width).unbind(-2)
