"""A linear layer on the kept patches: gathered straight from the images, then multiplied by cuBLAS."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from tilefuse.kernels.gather_tokens import gather, scatter_add
from tilefuse.kernels.matmul import matmul_float32
from tilefuse.kernels.patches import of_images, of_tokens


def forward(
    images: Tensor, weight: Tensor, bias: Tensor | None, position: Tensor | None, keep: Tensor
) -> Tensor:
    tokens = F.linear(_kept_patches(images, keep, weight.shape[2]), weight.flatten(1), bias)
    if position is None:
        return tokens.detach()  # `linear` returns a view, which autograd would not let change in place
    return gather(of_tokens(tokens), keep, position, len(position), gathered=True)


def backward(
    grad: Tensor,
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    position: Tensor | None,
    keep: Tensor,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    needs_images, needs_weight, needs_bias, needs_position = needs
    grad_images = grad_weight = grad_bias = grad_position = None
    patch_size = weight.shape[2]
    if needs_images or needs_weight:
        grad_tokens = grad.to(weight.dtype).flatten(0, 1)
    if needs_images:
        grad_images = images.new_empty(images.shape)
        target = of_images(grad_images, patch_size)
        grad_patches = (grad_tokens @ weight.flatten(1)).unflatten(0, keep.shape)
        scatter_add(grad_patches, keep, target.length, target, None, patch_size)
    if needs_weight:
        patches = _kept_patches(images, keep, patch_size).flatten(0, 1)
        grad_weight = matmul_float32(grad_tokens.T, patches).to(weight.dtype).view(weight.shape)
    if needs_bias and bias is not None:
        grad_bias = grad.sum((0, 1)).to(bias.dtype)
    if needs_position and position is not None:
        grad_position = scatter_add(grad, keep, len(position), None, position.dtype)
    return grad_images, grad_weight, grad_bias, grad_position


def _kept_patches(images: Tensor, keep: Tensor, patch_size: int) -> Tensor:
    """(B, K, C*P*P)."""
    patches = of_images(images, patch_size)
    return gather(patches, keep, None, patches.length, patch_size)
