from typing import Any

import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks
from tilefuse.ops.library import Kernel
from tilefuse.utils.distributed import gather_rows, has_two_rows, mean_share


def koleo(x: Tensor, *, eps: float = 1e-8, group: "torch.distributed.ProcessGroup | None" = None) -> Tensor:
    """`-(F.pairwise_distance(z, z[nearest], eps=eps) + eps).log().mean()`, for `z = F.normalize(x, eps=eps)`.

    DINOv2's regulariser, which spreads features over the sphere. It runs in float32, under autocast too.
    A row is never its own neighbour, so one row alone gives 0. Equal rows give each other no gradient.

    Args:
        x: (B, D).
        eps: a small positive number.
        group: ranks among all of whose rows the neighbours are found. Each weighs its loss so that the mean
            over the ranks, which DDP takes, is the whole batch's.

    Returns:
        The loss, in float32 (float64 for float64 inputs).
    """
    checks.Arguments().floats("x", x, "B", "D")
    if not isinstance(eps, (float, int)) or not 1e-18 <= eps < 1:
        raise ValueError(f"eps must be a number from 1e-18 to below 1; got {eps!r}")

    backend = backends.choose("koleo", x, across_ranks=group is not None)
    if backend == "reference":
        return reference.koleo(x, eps=eps, group=group)
    everyone, start = (x, 0) if group is None else gather_rows(x.float(), group)
    if not has_two_rows(everyone, group):
        return everyone.float().sum() * 0
    loss, _ = _forward(everyone, start, x.shape[0], eps, group is None, backend)
    return loss if group is None else mean_share(loss, x.shape[0], group)


class _KoLeo(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, start: int, count: int, eps: float, mean: bool, backend: str) -> Any:
        loss, nearest = _forward.run(x, start, count, eps, mean, backend)
        ctx.save_for_backward(x, nearest)
        ctx.options = start, eps, mean, backend
        ctx.set_materialize_grads(False)  # zeros for `nearest` would cost a launch
        return loss, nearest

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Any:
        return None if grad is None else _backward(grad, *ctx.saved_tensors, *ctx.options), *[None] * 5


def _fake(x: Tensor, start: int, count: int, *_: Any) -> Any:
    return x.new_empty((), dtype=torch.float32), x.new_empty(count, dtype=torch.int64)


# The sum or mean of the losses of `count` rows from `start` on, and each one's nearest other row of all in x.
_forward = Kernel(
    "koleo(Tensor x, SymInt start, SymInt count, float eps, bool mean, str backend) -> (Tensor, Tensor)",
    "koleo.forward",
    _fake,
    _KoLeo.apply,
)
_backward = Kernel(
    "koleo_backward(Tensor grad, Tensor x, Tensor nearest, SymInt start, float eps, bool mean,"
    " str backend) -> Tensor",
    "koleo.backward",
    lambda grad, x, *_: x.new_empty(x.shape),
)
