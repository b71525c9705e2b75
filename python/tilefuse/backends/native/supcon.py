from collections.abc import Sequence

from torch import Tensor

from tilefuse import _C
from tilefuse.backends.native.runtime import empty, gradient, scalar


def forward(
    features: Tensor, labels: Tensor, temperature: Tensor, start: int, count: int
) -> tuple[Tensor, Tensor, None]:
    losses, statistics = empty((count,)), empty((4, count))
    _C.supcon_forward(features, labels, temperature.item(), start, losses, statistics)
    return losses, statistics, None


def backward(
    grad: Tensor,
    features: Tensor,
    labels: Tensor,
    temperature: Tensor,
    statistics: Tensor,
    units: None,
    start: int,
    needs: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None]:
    grad_features = gradient(features, needs[0])
    grad_temperature = _C.supcon_backward(
        grad, features, labels, temperature.item(), start, statistics, grad_features
    )
    return grad_features, scalar(grad_temperature) if needs[1] else None
