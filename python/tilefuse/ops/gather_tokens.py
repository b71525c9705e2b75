from typing import Any

import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks
from tilefuse.ops.library import Kernel
from tilefuse.utils.dtypes import promoted


def gather_tokens(tokens: Tensor, keep: Tensor, position: Tensor | None = None) -> Tensor:
    """Selects each sample's kept tokens and adds their position embeddings.

    This is `(tokens + position)[torch.arange(B)[:, None], keep]`, but reads only the kept tokens. Both
    `tokens` and `position` get gradients.

    Paper: He et al., 2022, "Masked Autoencoders Are Scalable Vision Learners".

    Args:
        tokens: (B, L, D).
        keep: (B, K), int64 indices in [0, L). An index may repeat.
        position: (L, D), added to the tokens.

    Returns:
        (B, K, D), in the dtype of `tokens + position`.

    Example:
        >>> import torch, tilefuse
        >>> tokens = torch.arange(4.0).view(1, 4, 1)
        >>> tilefuse.gather_tokens(tokens, torch.tensor([[3, 1]])).flatten()
        tensor([3., 1.])
    """
    arguments = checks.Arguments()
    arguments.floats("tokens", tokens, "B", "L", "D")
    arguments.indices("keep", keep, "B", "K")
    arguments.optional_floats("position", position, "L", "D")

    backend = backends.choose("gather_tokens", tokens, position)
    if backend == "reference" or keep.numel() == 0:
        checks.keep_in_range(keep, tokens.shape[1])
        return reference.gather_tokens(tokens, keep, position)
    return _forward(tokens, keep, position, backend)


class _GatherTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, keep: Tensor, position: Tensor | None, backend: str) -> Tensor:
        visible = _forward.run(tokens, keep, position, backend)
        ctx.save_for_backward(keep)  # not the tokens, which may then be freed
        ctx.length, ctx.backend = tokens.shape[1], backend
        ctx.dtypes = tokens.dtype, None if position is None else position.dtype
        return visible

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        needs = ctx.needs_input_grad[::2]  # tokens, position
        dtypes = [dtype if needed else None for dtype, needed in zip(ctx.dtypes, needs, strict=True)]
        grad_tokens, grad_position = _backward(grad, *ctx.saved_tensors, ctx.length, *dtypes, ctx.backend)
        return grad_tokens, None, grad_position, None


def _fake(tokens: Tensor, keep: Tensor, position: Tensor | None, backend: str) -> Tensor:
    return tokens.new_empty(*keep.shape, tokens.shape[2], dtype=promoted(tokens, position))


def _fake_backward(
    grad: Tensor,
    keep: Tensor,
    length: int,
    tokens_dtype: torch.dtype | None,
    position_dtype: torch.dtype | None,
    backend: str,
) -> Any:
    batch, _, width = grad.shape
    return (
        tokens_dtype and grad.new_empty(batch, length, width, dtype=tokens_dtype),
        position_dtype and grad.new_empty(length, width, dtype=position_dtype),
    )


_forward = Kernel(
    "gather_tokens(Tensor tokens, Tensor keep, Tensor? position, str backend) -> Tensor",
    "gather_tokens.forward",
    _fake,
    _GatherTokens.apply,
)
# A dtype of None stands for a gradient that is not needed.
_backward = Kernel(
    "gather_tokens_backward(Tensor grad, Tensor keep, SymInt length, ScalarType? tokens_dtype,"
    " ScalarType? position_dtype, str backend) -> (Tensor?, Tensor?)",
    "gather_tokens.backward",
    _fake_backward,
)
