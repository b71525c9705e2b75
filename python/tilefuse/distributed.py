"""Sharing rows among the ranks of a torch.distributed group."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: list[int], start: int, group: "dist.ProcessGroup") -> Tensor:
        ctx.group, ctx.own = group, slice(start, start + len(rows))
        padded = rows.new_zeros(max(counts), *rows.shape[1:])  # gloo gathers equal sizes only
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded, group=group)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        total = grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True).contiguous()
        dist.all_reduce(total, group=ctx.group)
        return total[ctx.own].to(grad.dtype), None, None, None


def gather_rows(rows: Tensor, group: "dist.ProcessGroup") -> tuple[Tensor, int]:
    """All ranks' rows in rank order, and the index at which this rank's begin. Gradients flow back."""
    count = torch.full((1,), len(rows), device=rows.device)
    gathered = [torch.empty_like(count) for _ in range(group.size())]
    dist.all_gather(gathered, count, group=group)
    counts = torch.cat(gathered).tolist()
    start = sum(counts[: group.rank()])
    return _GatherRows.apply(rows, counts, start, group), start


def reduce_share(losses: Tensor, reduction: str, total_rows: int, group: "dist.ProcessGroup") -> Tensor:
    """Reduces one rank's losses so that the mean over ranks, which DDP takes, is the whole batch's loss."""
    if reduction == "none":
        return losses
    share = losses.sum() * group.size()
    return share / total_rows if reduction == "mean" else share


def total(x: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    """The sum of every rank's `x`, with no gradient."""
    if group is None:
        return x.detach()
    summed = x.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(summed, group=group)
    return summed


def mean_share(own_sum: Tensor, own_count: int, group: "dist.ProcessGroup | None") -> Tensor:
    """A rank's loss from its sum over `own_count` samples, such that the ranks' mean is the whole batch's.

    With no samples at all it is 0.
    """
    if group is None:
        return own_sum / torch.sym_max(own_count, 1)
    return own_sum * group.size() / total(own_sum.new_full((), own_count), group).clamp(min=1)


def whole_mean(own_mean: Tensor, own_count: int, group: "dist.ProcessGroup | None") -> Tensor:
    """The mean (K,) of all ranks' rows, from each one's mean over its `own_count`. With no rows it is 0."""
    if group is None:
        return own_mean
    sums = total(torch.cat([own_mean, own_mean.new_ones(1)]) * own_count, group)
    return sums[:-1] / sums[-1].clamp(min=1)


def log_total(logs: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    """The logarithm of the sum of every rank's `logs.exp()`, with no gradient."""
    if group is None:
        return logs.detach()
    parts = [torch.empty_like(logs) for _ in range(group.size())]
    dist.all_gather(parts, logs.detach(), group=group)
    return torch.stack(parts).logsumexp(0)
