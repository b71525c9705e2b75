from typing import Any

import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks
from tilefuse.ops.library import Kernel, empty_gradients
from tilefuse.utils.dtypes import matmul_operands, promoted


def embed_visible(
    images: Tensor, weight: Tensor, bias: Tensor | None, keep: Tensor, position: Tensor | None = None
) -> Tensor:
    """A vision transformer's patch embedding, computed for the kept patches only.

    This is `gather_tokens(F.conv2d(images, weight, bias, stride=P).flatten(2).mT, keep, position)`, but
    never reads a hidden patch. Every floating-point tensor gets a gradient.

    Paper: He et al., 2022, "Masked Autoencoders Are Scalable Vision Learners".

    Args:
        images: (B, C, H, W), with H and W multiples of P. An image has L = (H / P) * (W / P) patches.
        weight: (D, C, P, P), of a Conv2d whose kernel size and stride are P, in the dtype of `images`.
        bias: (D,) in the dtype of `images`, or None.
        keep: (B, K), int64 indices in [0, L) of patches in row-major order. An index may repeat.
        position: (L, D), added to the tokens.

    Returns:
        (B, K, D), in the dtype of the convolution's output plus `position`.

    Example:
        >>> import torch, tilefuse
        >>> images, conv = torch.rand(2, 3, 16, 16), torch.nn.Conv2d(3, 8, 4, stride=4)
        >>> keep, _ = tilefuse.random_masking(2, (4, 4))
        >>> tilefuse.embed_visible(images, conv.weight, conv.bias, keep).shape
        torch.Size([2, 4, 8])
    """
    arguments = checks.Arguments()
    arguments.floats("images", images, "B", "C", "H", "W")
    arguments.floats("weight", weight, "D", "C", "P", "P")
    arguments.optional_floats("bias", bias, "D")
    arguments.indices("keep", keep, "B", "K")
    length = arguments.sizes["L"] = checks.patch_count(images, weight.shape[2], "the size of weight")
    arguments.optional_floats("position", position, "L", "D")
    images, weight, bias = matmul_operands(images=images, weight=weight, bias=bias)

    backend = backends.choose("embed_visible", images, weight, position)
    if backend == "reference" or keep.numel() == 0:
        checks.keep_in_range(keep, length)
        return reference.embed_visible(images, weight, bias, keep, position)
    return _forward(images, weight, bias, position, keep, backend)


class _EmbedVisible(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        images: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        position: Tensor | None,
        keep: Tensor,
        backend: str,
    ) -> Tensor:
        tokens = _forward.run(images, weight, bias, position, keep, backend)
        ctx.save_for_backward(images, weight, bias, position, keep)
        ctx.backend = backend
        ctx.set_materialize_grads(False)
        return tokens

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return (None,) * 6
        needs = ctx.needs_input_grad[:4]  # images, weight, bias, position
        return *_backward(grad, *ctx.saved_tensors, needs, ctx.backend), None, None


def _fake(
    images: Tensor, weight: Tensor, bias: Tensor | None, position: Tensor | None, keep: Tensor, backend: str
) -> Tensor:
    return images.new_empty(*keep.shape, weight.shape[0], dtype=promoted(images, position))


_forward = Kernel(
    "embed_visible(Tensor images, Tensor weight, Tensor? bias, Tensor? position, Tensor keep, str backend)"
    " -> Tensor",
    "embed_visible.forward",
    _fake,
    _EmbedVisible.apply,
)
_backward = Kernel(
    "embed_visible_backward(Tensor grad, Tensor images, Tensor weight, Tensor? bias, Tensor? position,"
    " Tensor keep, bool[] needs, str backend) -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    "embed_visible.backward",
    lambda grad, *arguments: empty_gradients(arguments[:4], needs=arguments[-2]),
)
