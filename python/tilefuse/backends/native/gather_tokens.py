import torch
from torch import Tensor

from tilefuse import _C
from tilefuse.backends.native.runtime import empty
from tilefuse.utils.dtypes import promoted


def forward(tokens: Tensor, keep: Tensor, position: Tensor | None) -> Tensor:
    visible = empty((*keep.shape, tokens.shape[2]), promoted(tokens, position))
    _C.gather_tokens_forward(tokens, keep, position, visible)
    return visible


def backward(
    grad: Tensor,
    keep: Tensor,
    length: int,
    tokens_dtype: torch.dtype | None,
    position_dtype: torch.dtype | None,
) -> tuple[Tensor | None, Tensor | None]:
    batch, _, width = grad.shape
    grad_tokens = empty((batch, length, width), tokens_dtype) if tokens_dtype else None
    grad_position = empty((length, width), position_dtype) if position_dtype else None
    _C.gather_tokens_backward(grad, keep, length, grad_tokens, grad_position)
    return grad_tokens, grad_position
