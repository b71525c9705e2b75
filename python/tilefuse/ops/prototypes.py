"""L2-normalised prototypes (K, D) for the head losses, in few passes over them.

`F.normalize` and its derivative make about a dozen passes, most into new tensors. The Functions here
overwrite the gradient that they receive, so their output must go to one of our losses and nowhere else.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tilefuse import backends
from tilefuse.reference.precision import unit_rows

_EPS = 1e-12  # F.normalize's
_ROWS_PER_WIDTH = 2  # up to here, the logits take at most twice the memory of a normalised copy


def unit_prototypes(weight: Tensor) -> Tensor:
    """`F.normalize(weight)`."""
    return _UnitPrototypes.apply(weight) if _is_eager() else unit_rows(weight)


def prototype_logits(features: Tensor, weight: Tensor) -> Tensor:
    """`features @ F.normalize(weight).T`: (..., D) and (K, D) give (..., K)."""
    if not worth_scaling_logits(features, weight):
        return features @ unit_prototypes(weight).T
    return _ScaledLogits.apply(features.flatten(0, -2), weight).unflatten(0, features.shape[:-1])


def worth_scaling_logits(features: Tensor, weight: Tensor) -> bool:
    """Whether the rows are so few that storing and scaling the logits is cheaper than copying `weight`."""
    return (
        _is_eager()
        and features.is_cpu
        and features.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and features.shape[:-1].numel() <= _ROWS_PER_WIDTH * weight.shape[1]
    )


def _is_eager() -> bool:
    """The compiler fuses the plain formula itself. torch.func and second derivatives need that formula."""
    plain = torch.compiler.is_compiling() or backends.transforms_active() or backends.forced() == "reference"
    return not plain


def _inverse_norms(weight: Tensor) -> Tensor:
    dtype = torch.promote_types(weight.dtype, torch.float32)
    return torch.linalg.vector_norm(weight, dim=1, dtype=dtype).clamp_(min=_EPS).reciprocal_()


class _UnitPrototypes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        scales = _inverse_norms(weight)[:, None]
        units = torch.mul(weight, scales, out=torch.empty_like(weight))
        ctx.save_for_backward(units, scales)
        return units

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        units, scales = ctx.saved_tensors
        with torch.autocast(grad.device.type, enabled=False):
            radial = torch.bmm(grad[:, None], units[:, :, None])[:, 0]  # (K, 1), with no (K, D) temporary
        return grad.addcmul_(units, radial, value=-1).mul_(scales)


class _ScaledLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor) -> Tensor:
        scales = _inverse_norms(weight)
        logits = torch.mm(features, weight.T).mul_(scales)
        ctx.save_for_backward(features, weight, scales, logits)
        return logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        features, weight, scales, logits = ctx.saved_tensors
        grad = grad.mul_(scales)
        with torch.autocast("cpu", enabled=False):
            grad_features = grad @ weight if ctx.needs_input_grad[0] else None
            grad_weight = grad.T @ features if ctx.needs_input_grad[1] else None
        if grad_weight is not None:
            radial = grad.mul_(logits).sum(0).mul_(scales)  # (K,)
            grad_weight.addcmul_(weight, radial[:, None], value=-1)
        return grad_features, grad_weight
