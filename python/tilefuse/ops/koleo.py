from typing import Any

import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks
from tilefuse.ops.library import Kernel
from tilefuse.utils.distributed import ddp_mean, gather_rows, has_two_rows


def koleo(x: Tensor, *, eps: float = 1e-8, group: "torch.distributed.ProcessGroup | None" = None) -> Tensor:
    """The KoLeo regulariser of DINOv2, which spreads features over the unit sphere.

        z = F.normalize(x, eps=eps)
        -(F.pairwise_distance(z, z[nearest], eps=eps) + eps).log().mean()

    `nearest` is each row's nearest other row, so one row alone gives 0. Equal rows give a finite loss, and
    give each other no gradient. It runs in float32, under autocast too, and stores no (B, B) matrix; on a
    GPU it works within `memory_budget`.

    Paper: Sablayrolles et al., 2019, "Spreading Vectors for Similarity Search".

    Args:
        x: (B, D).
        eps: from 1e-18 to below 1.
        group: a process group. Neighbours are found among the rows of
            all its ranks. Batch sizes may differ between ranks. Each rank's loss is
            weighted so that the mean over the ranks, which DDP takes, is the global batch's loss.

    Returns:
        The loss, in float32 (float64 for float64 inputs).

    Example:
        >>> import torch, tilefuse
        >>> x = torch.tensor([[1.0, 0.0], [-1.0, 0.0]])
        >>> round(tilefuse.koleo(x).item(), 3)  # -log(2)
        -0.693
    """
    checks.Arguments().floats("x", x, "B", "D")
    if not isinstance(eps, (float, int)) or not 1e-18 <= eps < 1:
        raise ValueError(f"eps must be a number from 1e-18 to below 1; got {eps!r}")

    backend = backends.choose("koleo", x, across_ranks=group is not None)
    if backend == "reference":
        return reference.koleo(x, eps=eps, group=group)
    all_rows, start = (x, 0) if group is None else gather_rows(x.float(), group)
    if not has_two_rows(all_rows, group):
        return all_rows.float().sum() * 0
    loss, _ = _forward(all_rows, start, x.shape[0], eps, group is None, backend)
    return loss if group is None else ddp_mean(loss, x.shape[0], group)


class _KoLeo(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, start: int, count: int, eps: float, mean: bool, backend: str) -> Any:
        loss, nearest = _forward.run(x, start, count, eps, mean, backend)
        ctx.save_for_backward(x, nearest)
        ctx.options, ctx.backend = (start, eps, mean), backend
        ctx.set_materialize_grads(False)
        return loss, nearest

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Any:
        if grad is None:
            return (None,) * 6
        return _backward(grad, *ctx.saved_tensors, *ctx.options, ctx.backend), *(None,) * 5


def _fake(x: Tensor, start: int, count: int, *_: Any) -> Any:
    return x.new_empty((), dtype=torch.float32), x.new_empty(count, dtype=torch.int64)


# The sum or mean of the losses of x[start : start + count], and each such row's nearest other row of x.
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
