from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tilefuse.reference.poly import poly, poly_derivative
from tilefuse.reference.precision import widen


def dual_stream(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], coefficients: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Computes every layer's full Jacobian. See `tilefuse.dual_stream`."""
    hidden, jacobian, norms = x, None, []
    for weight, bias, cubic in zip(weights, biases, coefficients, strict=True):
        z = F.linear(hidden, weight, bias)
        hidden = poly(z, cubic)
        jacobian = poly_derivative(z, cubic)[..., None] * (weight if jacobian is None else weight @ jacobian)
        norms.append(widen(jacobian).square().sum((1, 2)))  # the Jacobian is (B, H, D)
    return hidden, torch.stack(norms, dim=1)
