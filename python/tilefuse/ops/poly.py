from typing import Any

import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks
from tilefuse.ops.library import Kernel, empty_gradients
from tilefuse.reference.poly import poly_derivative
from tilefuse.reference.precision import widen
from tilefuse.utils.dtypes import promoted


def poly(z: Tensor, coefficients: Tensor) -> Tensor:
    """ChainzRule's activation: `c0 + c1 * z + c2 * z**2 + c3 * z**3`, with its own cubic for each neuron.

    Both tensors get gradients, of any order.

    Paper: Martnishn, 2026, "ChainzRule: Sample-Efficient, Robust Deep Learning Across Tabular, NLP, and
    Vision Tasks".

    Args:
        z: (..., H).
        coefficients: (H, 4), the columns c0 to c3.

    Returns:
        (..., H), in the dtype of `z * coefficients`.

    Example:
        >>> import torch, tilefuse
        >>> coefficients = torch.tensor([[0.0, 1.0, 0.0, 0.0], [1.0, 0.0, 0.0, 1.0]])  # z, and 1 + z**3
        >>> tilefuse.poly(torch.tensor([2.0, 2.0]), coefficients)
        tensor([2., 9.])
    """
    if not isinstance(z, Tensor) or z.ndim == 0:
        raise TypeError("z must be a tensor of shape (..., H)")
    arguments = checks.Arguments()
    arguments.floats("z", z, *z.shape[:-1], "H")
    arguments.floats("coefficients", coefficients, "H", 4)

    backend = backends.choose("poly", z, coefficients)
    if backend == "reference":
        return reference.poly(z, coefficients)
    if z.ndim == 2:
        return _forward(z, coefficients, backend)
    return _forward(z.reshape(-1, z.shape[-1]), coefficients, backend).view(z.shape)


class _Poly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, coefficients: Tensor, backend: str) -> Tensor:
        values = _forward.run(z, coefficients, backend)
        ctx.save_for_backward(z, coefficients)
        ctx.backend = backend
        return values

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        z, coefficients = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return *_backward(grad, z, coefficients, ctx.needs_input_grad[:2], ctx.backend), None
        # Under create_graph=True, as for a gradient penalty, use PyTorch ops that autograd can differentiate.
        grad, z = widen(grad), widen(z)
        grad_columns = [(grad * z**power).sum(0) for power in range(4)]
        return grad * poly_derivative(z, widen(coefficients)), torch.stack(grad_columns, dim=1), None


_forward = Kernel(
    "poly(Tensor z, Tensor coefficients, str backend) -> Tensor",
    "poly.forward",
    lambda z, coefficients, backend: z.new_empty(z.shape, dtype=promoted(z, coefficients)),
    _Poly.apply,
)
_backward = Kernel(
    "poly_backward(Tensor grad, Tensor z, Tensor coefficients, bool[] needs, str backend)"
    " -> (Tensor?, Tensor?)",
    "poly.backward",
    lambda grad, z, coefficients, needs, backend: empty_gradients((z, coefficients), needs),
)
