from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks
from tilefuse.ops.library import Kernel, empty_gradients, with_backward
from tilefuse.utils.dtypes import matmul_operands, promoted


def embed_visible(
    images: Tensor, weight: Tensor, bias: Tensor | None, keep: Tensor, position: Tensor | None = None
) -> Tensor:
    """`gather_tokens(F.conv2d(images, weight, bias, P).flatten(2).mT, keep, position)`, of kept patches only.

    Args:
        images: (B, C, H, W), with H and W multiples of P. Hidden patches are never read.
        weight, bias: those of a Conv2d whose kernel and stride are P: (D, C, P, P), and (D,) or None.
        keep: (B, K) int64 indices of patches in row-major order, each in [0, L). An index may repeat.
        position: (L, D), added to the tokens.

    Returns:
        (B, K, D), in the dtype of the convolution plus `position`.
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


def _fake(
    images: Tensor, weight: Tensor, bias: Tensor | None, position: Tensor | None, keep: Tensor, backend: str
) -> Tensor:
    return images.new_empty(*keep.shape, weight.shape[0], dtype=promoted(images, position))


_backward = Kernel(
    "embed_visible_backward(Tensor grad, Tensor images, Tensor weight, Tensor? bias, Tensor? position,"
    " Tensor keep, bool[] needs, str backend) -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    "embed_visible.backward",
    lambda grad, *arguments: empty_gradients(arguments[:4], needs=arguments[-2]),
)
_forward = with_backward(
    "embed_visible(Tensor images, Tensor weight, Tensor? bias, Tensor? position, Tensor keep, str backend)"
    " -> Tensor",
    "embed_visible.forward",
    _fake,
    _backward,
    gradients=4,
)
