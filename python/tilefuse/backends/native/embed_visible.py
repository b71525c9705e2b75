from collections.abc import Sequence

import torch
from torch import Tensor

from tilefuse import _C
from tilefuse.backends.native import gather_tokens
from tilefuse.backends.native.runtime import empty
from tilefuse.utils.dtypes import promoted


def _matmul(a: Tensor, b: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    product = empty((a.shape[0], b.shape[1]), dtype)
    _C.matmul(a, b, False, product)
    return product


def forward(
    images: Tensor, weight: Tensor, bias: Tensor | None, position: Tensor | None, keep: Tensor
) -> Tensor:
    tokens, matrix = empty((*keep.shape, weight.shape[0])), weight.flatten(1)
    inputs = images, matrix, bias, position, keep
    _C.embed_visible_forward(*inputs, weight.shape[2], tokens.flatten(0, 1))
    return tokens.to(promoted(images, position))


def backward(
    grad: Tensor,
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    position: Tensor | None,
    keep: Tensor,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    batch, channels, height, width = images.shape
    patch_size = weight.shape[2]
    rows, columns = height // patch_size, width // patch_size
    per_token = grad.flatten(0, 1)
    grad_images = grad_weight = grad_bias = grad_position = None
    if needs[0]:
        kept = _matmul(per_token, weight.flatten(1)).unflatten(0, keep.shape)
        patches, _ = gather_tokens.backward(kept, keep, rows * columns, images.dtype, None)
        assert patches is not None
        grid = patches.view(batch, rows, columns, channels, patch_size, patch_size)
        grad_images = grid.permute(0, 3, 1, 4, 2, 5).contiguous().view(images.shape)
    if needs[1]:
        kept = empty((keep.numel(), channels * patch_size * patch_size))
        _C.gather_patches(images, keep, patch_size, kept)
        grad_weight = _matmul(per_token.T, kept, weight.dtype).view(weight.shape)
    if needs[2]:
        grad_bias = per_token.sum(0, dtype=torch.float32).to(weight.dtype)
    if needs[3] and position is not None:
        _, grad_position = gather_tokens.backward(grad, keep, rows * columns, None, position.dtype)
    return grad_images, grad_weight, grad_bias, grad_position
