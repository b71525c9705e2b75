"""NT-Xent: one softmax of the unit rows over themselves, in which rows 2k and 2k + 1 skip each other.

The scores are symmetric, so going backward one product with the rows gives a row's gradient both as an anchor
and as a negative. That makes 6N²D flops in all, with one writer for each row.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilefuse.dtypes import empty_float32
from tilefuse.kernels import contrastive, softmax
from tilefuse.kernels.softmax_backward import pull
from tilefuse.kernels.softmax_tiles import Skip
from tilefuse.kernels.tiles import Scalar, matrix
from tilefuse.kernels.unit_rows import empty_units, normalize_into

_OWN_PAIR = Skip(span=2)


def forward(a: Tensor, b: Tensor | None, temperature: Scalar, reduction: str) -> tuple[Tensor, Tensor]:
    units = _interleaved_units(a, b)
    rows = matrix(units)
    partials = softmax.sweep(rows, rows, None, temperature, skip=_OWN_PAIR)
    losses = empty_float32(a, len(units))
    statistics = contrastive.write_losses(losses, partials, units, units, temperature, swap=1, cosines=True)
    if reduction != "none":
        return getattr(losses, reduction)(), statistics
    return losses if b is None else torch.cat(_halves(losses)), statistics


def backward(
    grad: Tensor,
    a: Tensor,
    b: Tensor | None,
    temperature: Scalar,
    statistics: Tensor,
    reduction: str,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    rows = matrix(_interleaved_units(a, b))
    if reduction == "none" and b is not None:
        grad = grad.unflatten(0, (2, -1)).T.flatten()
    row_maxes, weights, misses = contrastive.weigh(statistics, grad)
    pulls = pull(rows, rows, rows, temperature, row_maxes, weights, skip=_OWN_PAIR, mutual=True, cosines=True)

    grad_a, grad_b = a.new_empty(a.shape), None if b is None else b.new_empty(b.shape)
    slopes = contrastive.write_pair_gradients(
        _halves(grad_a) if grad_b is None else (grad_a, grad_b),
        _halves(a) if b is None else (a, b),
        (pulls[:, 0, 0::2], pulls[:, 0, 1::2]),
        misses.view(-1, 2),
        temperature,
        normalize=True,
        factor=1 / rows.rows if reduction == "mean" else 1.0,
    )
    return grad_a if needs[0] else None, grad_b if needs[1] else None, slopes.sum() if needs[2] else None


def _halves(interleaved: Tensor) -> tuple[Tensor, Tensor]:
    return interleaved[0::2], interleaved[1::2]


def _interleaved_units(a: Tensor, b: Tensor | None) -> Tensor:
    units = empty_units(a, len(a) if b is None else 2 * len(a))
    normalize_into(_halves(a) if b is None else (a, b), _halves(units))
    return units
