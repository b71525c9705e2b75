from collections.abc import Sequence

from torch import Tensor

from tilefuse import _C
from tilefuse.backends.native.runtime import empty, gradient, scalar


def _two_views(a: Tensor | None, b: Tensor | None, interleaved: bool) -> tuple[Tensor | None, Tensor | None]:
    return (a[0::2], a[1::2]) if interleaved and a is not None else (a, b)


def _by_view(per_row: Tensor, interleaved: bool) -> Tensor:
    """(2B,) -> (2, B). A scalar stays one: the kernel reads it with strides of 0."""
    if per_row.ndim == 0:
        return per_row
    return per_row.unflatten(0, (-1, 2)).T if interleaved else per_row.unflatten(0, (2, -1))


def forward(
    a: Tensor, b: Tensor | None, temperature: Tensor, reduction: str, keep: bool
) -> tuple[Tensor, Tensor, None, None]:
    interleaved = b is None
    rows = a.shape[0] if interleaved else 2 * a.shape[0]
    statistics = empty((3, rows))
    losses = empty((rows,)) if reduction == "none" else None
    total = _C.nt_xent_forward(
        *_two_views(a, b, interleaved),
        temperature.item(),
        False,
        True,
        None if losses is None else _by_view(losses, interleaved),
        statistics,
    )
    if losses is not None:
        return losses, statistics, None, None
    return scalar(total / rows if reduction == "mean" else total), statistics, None, None


def backward(
    grad: Tensor,
    a: Tensor,
    b: Tensor | None,
    temperature: Tensor,
    statistics: Tensor,
    units: None,
    scores: None,
    reduction: str,
    keep: bool,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    interleaved = b is None
    rows = statistics.shape[1]
    grad_a, grad_b = gradient(a, needs[0]), gradient(b, needs[1])
    grad_temperature = _C.nt_xent_backward(
        _by_view(grad, interleaved),
        1 / rows if reduction == "mean" else 1,
        *_two_views(a, b, interleaved),
        temperature.item(),
        False,
        True,
        statistics,
        *_two_views(grad_a, grad_b, interleaved),
    )
    return grad_a, grad_b, scalar(grad_temperature) if needs[2] else None
