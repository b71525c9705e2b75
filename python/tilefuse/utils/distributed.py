"""Sharing rows among the ranks of a torch.distributed group.

An op makes the same collectives, on the same numbers, on every back end: ranks need not choose the same one.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilefuse.utils.sizes import larger

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_UNLIKE_ROWS = "the ranks of group must agree on the width, the dtype and requires_grad, even with no rows"


def or_world(group: "dist.ProcessGroup | None") -> "dist.ProcessGroup | None":
    """`group` if there is one, else all ranks, or None in a process that runs alone."""
    if group is None and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return dist.group.WORLD
    return group


def _stacked(x: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """Every rank's `x`, which has one shape on all, along a new first dimension."""
    parts = [x.new_empty(x.shape) for _ in range(group.size())]
    dist.all_gather(parts, x.contiguous(), group=group)
    return torch.stack(parts)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        counts: Tensor,
        start: int,
        longest: int,
        whole: int,
        group: "dist.ProcessGroup",
    ) -> Tensor:
        ctx.group, ctx.start, ctx.count = group, start, rows.shape[0]
        # Gloo gathers equal sizes only. Indices, unlike slices, compile without knowing the sizes.
        padded = rows.new_zeros(longest, *rows.shape[1:])
        padded.index_copy_(0, torch.arange(rows.shape[0], device=rows.device), rows)
        places, ends = torch.arange(whole, device=rows.device), counts.cumsum(0)
        owners = torch.searchsorted(ends, places, right=True)
        return _stacked(padded, group)[owners, places - (ends - counts)[owners]]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        summed = total(grad.to(torch.promote_types(grad.dtype, torch.float32)), ctx.group)
        own = ctx.start + torch.arange(ctx.count, device=grad.device)
        return summed.index_select(0, own).to(grad.dtype), *[None] * 5


def gather_rows(rows: Tensor, group: "dist.ProcessGroup") -> tuple[Tensor, int]:
    """All ranks' rows in rank order, and the index at which this rank's begin. Gradients flow back.

    The host waits once, for the sizes.
    """
    tracked = rows.requires_grad and torch.is_grad_enabled()
    facts = rows.shape[0], rows.shape[-1], _DTYPES.index(rows.dtype), int(tracked)
    table = _stacked(torch.stack([rows.new_full((), x, dtype=torch.int64) for x in facts]), group)
    counts, unlike = table[:, 0], (table[:, 1:] != table[0, 1:]).sum()
    sizes = counts[: group.rank()].sum(), counts.max(), counts.sum()
    start, longest, whole, differences = torch.stack([*sizes, unlike]).tolist()
    # Every rank raises, where a collective would leave some waiting.
    if torch.compiler.is_compiling():
        torch._assert_async(unlike == 0, _UNLIKE_ROWS)
    elif differences:
        raise ValueError(_UNLIKE_ROWS)
    return _GatherRows.apply(rows, counts, start, longest, whole, group), start


def has_two_rows(everyone: Tensor, group: "dist.ProcessGroup | None") -> bool:
    """Whether there are two rows or more. A compiled graph cannot branch on gathered rows, so it asserts."""
    if group is not None and torch.compiler.is_compiling():
        torch._check(everyone.shape[0] >= 2)
        return True
    return everyone.shape[0] >= 2


def gather_pairs(first: Tensor, second: Tensor, group: "dist.ProcessGroup") -> tuple[Tensor, Tensor, int]:
    """`gather_rows` of two tensors of one shape, for the collectives and the wait of one."""
    pairs, start = gather_rows(torch.stack([first, second], dim=1), group)
    return pairs[:, 0], pairs[:, 1], start


def reduce_share(losses: Tensor, reduction: str, group: "dist.ProcessGroup") -> Tensor:
    """Reduces one rank's losses so that the mean over ranks, which DDP takes, is the whole batch's loss."""
    if reduction == "mean":
        return mean_share(losses.sum(), losses.shape[0], group)
    return losses if reduction == "none" else losses.sum() * group.size()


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
        return own_sum / larger(own_count, 1)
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
    return _stacked(logs.detach(), group).logsumexp(0)
