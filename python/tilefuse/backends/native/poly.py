from collections.abc import Sequence

from torch import Tensor

from tilefuse import _C
from tilefuse.backends.native.runtime import empty, gradient
from tilefuse.utils.dtypes import promoted


def forward(z: Tensor, coefficients: Tensor) -> Tensor:
    values = empty(z.shape, promoted(z, coefficients))
    _C.poly_forward(z, coefficients, values)
    return values


def backward(
    grad: Tensor, z: Tensor, coefficients: Tensor, needs: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    grads = tuple(map(gradient, (z, coefficients), needs))
    _C.poly_backward(grad, z, coefficients, *grads)
    return grads
