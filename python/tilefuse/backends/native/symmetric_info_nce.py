from collections.abc import Sequence

from torch import Tensor

from tilefuse import _C
from tilefuse.backends.native.runtime import empty, gradient, scalar


def forward(
    query: Tensor,
    key: Tensor,
    temperature: Tensor,
    inverse: bool,
    normalize: bool,
    reduction: str,
    keep: bool,
) -> tuple[Tensor, Tensor, None, None]:
    batch, divisor = query.shape[0], 1 / temperature.item() if inverse else temperature.item()
    losses, statistics = empty((2, batch)) if reduction == "none" else None, empty((3, 2 * batch))
    total = _C.nt_xent_forward(query, key, divisor, True, normalize, losses, statistics)
    loss = scalar(total * _factor(reduction, batch)) if losses is None else losses.mean(0)
    return loss, statistics, None, None


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    temperature: Tensor,
    statistics: Tensor,
    units: None,
    scores: None,
    inverse: bool,
    normalize: bool,
    reduction: str,
    keep: bool,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    batch, divisor = query.shape[0], 1 / temperature.item() if inverse else temperature.item()
    grads = list(map(gradient, (query, key), needs))
    grad_by_direction = grad.expand(2, batch) if grad.ndim else grad
    factor = _factor(reduction, batch)
    grad_divisor = _C.nt_xent_backward(
        grad_by_direction, factor, query, key, divisor, True, normalize, statistics, *grads
    )
    return *grads, scalar(-grad_divisor * divisor**2 if inverse else grad_divisor) if needs[2] else None


def _factor(reduction: str, batch: int) -> float:
    """A pair's loss is the mean of its losses in the two directions."""
    return 0.5 / batch if reduction == "mean" else 0.5
