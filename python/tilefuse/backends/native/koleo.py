import torch
from torch import Tensor

from tilefuse import _C
from tilefuse.backends.native.runtime import empty, scalar


def forward(x: Tensor, start: int, count: int, eps: float, mean: bool) -> tuple[Tensor, Tensor]:
    nearest = empty((count,), torch.int64)
    return scalar(_C.koleo_forward(x, start, eps, nearest) / (count if mean else 1)), nearest


def backward(grad: Tensor, x: Tensor, nearest: Tensor, start: int, eps: float, mean: bool) -> Tensor:
    grad_x = empty(x.shape, x.dtype)
    _C.koleo_backward(grad.item() / (nearest.shape[0] if mean else 1), x, nearest, start, eps, grad_x)
    return grad_x
