from typing import Any

import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks
from tilefuse.ops.library import Kernel
from tilefuse.utils.checks import check_integer
from tilefuse.utils.dtypes import promoted


def scatter_tokens(
    visible: Tensor, keep: Tensor, mask_token: Tensor, length: int, position: Tensor | None = None
) -> Tensor:
    """Builds a masked autoencoder's decoder input: the visible tokens in place, and the mask token elsewhere.

    This is `mask_token.expand(B, L, D).scatter(1, keep[..., None].expand(B, K, D), visible) + position`,
    in one pass. Every floating-point tensor gets a gradient.

    Paper: He et al., 2022, "Masked Autoencoders Are Scalable Vision Learners".

    Args:
        visible: (B, K, D).
        keep: (B, K), the int64 index in [0, L) of each visible token.
        mask_token: (D,).
        length: L.
        position: (L, D), added to all tokens.

    Returns:
        (B, L, D), in the dtype of `visible + mask_token + position`.

    Raises:
        IndexError: if an index is out of range, or repeats within a row. On a GPU it is a device-side assert.

    Example:
        >>> import torch, tilefuse
        >>> visible, keep = torch.tensor([[[7.0], [8.0]]]), torch.tensor([[3, 1]])
        >>> tilefuse.scatter_tokens(visible, keep, torch.zeros(1), length=4).flatten()
        tensor([0., 8., 0., 7.])
    """
    check_integer("length", length, least=0)
    arguments = checks.Arguments(L=length)
    arguments.floats("visible", visible, "B", "K", "D")
    arguments.indices("keep", keep, "B", "K")
    arguments.floats("mask_token", mask_token, "D")
    arguments.optional_floats("position", position, "L", "D")
    if keep.shape[1] > length:
        raise ValueError(f"keep has {keep.shape[1]} indices a row, more than length={length}")

    backend = backends.choose("scatter_tokens", visible, mask_token, position)
    if backend == "reference":
        checks.keep_in_range(keep, length)
        checks.require(keep.sort().values.diff() != 0, IndexError, "keep repeats an index within a row")
        return reference.scatter_tokens(visible, keep, mask_token, length, position)
    return _forward(visible, keep, mask_token, length, position, backend)


class _ScatterTokens(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        visible: Tensor,
        keep: Tensor,
        mask_token: Tensor,
        length: int,
        position: Tensor | None,
        backend: str,
    ) -> Tensor:
        tokens = _forward.run(visible, keep, mask_token, length, position, backend)
        ctx.save_for_backward(keep)
        sources = zip((visible, mask_token, position), ctx.needs_input_grad[::2], strict=True)
        ctx.dtypes = [x.dtype if x is not None and needed else None for x, needed in sources]
        ctx.backend = backend
        return tokens

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grad_visible, grad_mask_token, grad_position = _backward(
            grad, *ctx.saved_tensors, *ctx.dtypes, ctx.backend
        )
        return grad_visible, None, grad_mask_token, None, grad_position, None


def _fake(
    visible: Tensor, keep: Tensor, mask_token: Tensor, length: int, position: Tensor | None, backend: str
) -> Tensor:
    batch, _, width = visible.shape
    return visible.new_empty(batch, length, width, dtype=promoted(visible, mask_token, position))


def _fake_backward(grad: Tensor, keep: Tensor, *dtypes_and_backend: Any) -> Any:
    _, length, width = grad.shape
    shapes = (*keep.shape, width), (width,), (length, width)
    dtypes = dtypes_and_backend[:3]
    return tuple(
        dtype and grad.new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)
    )


_forward = Kernel(
    "scatter_tokens(Tensor visible, Tensor keep, Tensor mask_token, SymInt length, Tensor? position,"
    " str backend) -> Tensor",
    "scatter_tokens.forward",
    _fake,
    _ScatterTokens.apply,
)
# A dtype of None stands for a gradient that is not needed.
_backward = Kernel(
    "scatter_tokens_backward(Tensor grad, Tensor keep, ScalarType? visible_dtype,"
    " ScalarType? mask_token_dtype, ScalarType? position_dtype, str backend)"
    " -> (Tensor?, Tensor?, Tensor?)",
    "scatter_tokens.backward",
    _fake_backward,
)
