import torch
from torch import Tensor

from tilefuse import _C
from tilefuse.backends.native.runtime import empty
from tilefuse.utils.dtypes import promoted


def forward(
    visible: Tensor, keep: Tensor, mask_token: Tensor, length: int, position: Tensor | None
) -> Tensor:
    batch, _, width = visible.shape
    tokens = empty((batch, length, width), promoted(visible, mask_token, position))
    _C.scatter_tokens_forward(visible, keep, mask_token, position, tokens)
    return tokens


def backward(grad: Tensor, keep: Tensor, *dtypes: torch.dtype | None) -> tuple[Tensor | None, ...]:
    _, length, width = grad.shape
    shapes = (*keep.shape, width), (width,), (length, width)
    grads = tuple(empty(shape, dtype) if dtype else None for shape, dtype in zip(shapes, dtypes, strict=True))
    _C.scatter_tokens_backward(grad, keep, *grads)
    return grads
