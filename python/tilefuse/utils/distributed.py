"""Collectives for losses whose batch is split across the ranks of a process group.

An op makes the same collective calls on every back end, so the ranks need not choose the same one.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilefuse.utils import private_apis
from tilefuse.utils.sizes import larger

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_MISMATCH = "the ranks of group must agree on the width, the dtype and requires_grad, even with no rows"


def group_or_world(group: "dist.ProcessGroup | None") -> "dist.ProcessGroup | None":
    """`group` if given, else the default group, or None if there is only one process."""
    if group is None and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return dist.group.WORLD
    return group


def group_of_size(group: "dist.ProcessGroup | None", world_size: int) -> "dist.ProcessGroup | None":
    """`group_or_world`, for a module that was told its `world_size`. None if that is 1."""
    if world_size == 1:
        return None
    group = group_or_world(group)
    actual_size = 1 if group is None else group.size()
    if actual_size != world_size:
        raise ValueError(f"world_size is {world_size}, but torch.distributed has {actual_size}")
    return group


def is_dtensor(value: object) -> bool:
    """`isinstance(value, DTensor)`, without the slow import."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def _all_gather(x: Tensor, group: "dist.ProcessGroup") -> list[Tensor]:
    """Every rank's `x`. They have one shape."""
    parts = [x.new_empty(x.shape) for _ in range(group.size())]
    dist.all_gather(parts, x.contiguous(), group=group)
    return parts


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, counts: list[int], start: int, max_count: int, group: "dist.ProcessGroup"
    ) -> Tensor:
        ctx.group, ctx.start, ctx.count = group, start, rows.shape[0]
        if not torch.compiler.is_compiling() and min(counts) == max_count:
            return torch.cat(_all_gather(rows, group))
        # Gloo gathers only equal sizes, so pad. Unlike slices, indices compile with unknown sizes.
        padded = rows.new_zeros(max_count, *rows.shape[1:])
        padded.index_copy_(0, torch.arange(rows.shape[0], device=rows.device), rows)
        parts = zip(_all_gather(padded, group), counts, strict=True)
        return torch.cat([x.index_select(0, torch.arange(count, device=x.device)) for x, count in parts])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        summed = all_reduce_sum(grad.to(torch.promote_types(grad.dtype, torch.float32)), ctx.group)
        local = ctx.start + torch.arange(ctx.count, device=grad.device)
        return summed.index_select(0, local).to(grad.dtype), *[None] * 4


def gather_rows(rows: Tensor, group: "dist.ProcessGroup") -> tuple[Tensor, int]:
    """Concatenates all ranks' rows, whose counts may differ. Returns them and this rank's first index.

    It is differentiable. If the group has a back end for CPU tensors, as with "cpu:gloo,cuda:nccl", the
    counts go from host to host. Otherwise the host waits for the device once, to read them.
    """
    counts, start, max_count = _exchange_counts(rows, group)
    return _GatherRows.apply(rows, counts, start, max_count, group), start


def gather_labelled(
    rows: Tensor, labels: Tensor, group: "dist.ProcessGroup | None"
) -> tuple[Tensor, Tensor, int]:
    """`gather_rows`, with each row's integer label."""
    if group is None:
        return rows, labels, 0
    counts, start, max_count = _exchange_counts(rows, group)
    rows, labels = (_GatherRows.apply(x, counts, start, max_count, group) for x in (rows, labels.long()))
    return rows, labels, start


def _exchange_counts(rows: Tensor, group: "dist.ProcessGroup") -> tuple[list[int], int, int]:
    """Each rank's number of rows, this rank's first index, and the greatest number."""
    needs_grad = rows.requires_grad and torch.is_grad_enabled()
    metadata = rows.shape[0], rows.shape[-1], _DTYPES.index(rows.dtype), int(needs_grad)
    device = "cpu" if "cpu:" in dist.get_backend_config(group) else rows.device
    own = torch.stack([torch.full((), x, dtype=torch.int64, device=device) for x in metadata])
    table = torch.stack(_all_gather(own, group))
    column, mismatches = table[:, 0], (table[:, 1:] != table[0, 1:]).sum()
    totals = torch.stack([column[: group.rank()].sum(), column.max(), mismatches])
    start, max_count, mismatch_count, *counts = torch.cat([totals, column]).tolist()
    # Raise on every rank: a mismatched collective would hang some of them.
    if torch.compiler.is_compiling():
        private_apis.assert_async(mismatches == 0, _MISMATCH)
    elif mismatch_count:
        raise ValueError(_MISMATCH)
    return counts, start, max_count


def has_two_rows(all_rows: Tensor, group: "dist.ProcessGroup | None") -> bool:
    """Whether there are two rows or more. A compiled graph cannot branch on gathered rows, so it asserts."""
    if group is not None and torch.compiler.is_compiling():
        private_apis.assert_symbolic(all_rows.shape[0] >= 2)
        return True
    return all_rows.shape[0] >= 2


def gather_pairs(first: Tensor, second: Tensor, group: "dist.ProcessGroup") -> tuple[Tensor, Tensor, int]:
    """`gather_rows` of two tensors of one shape, with the collectives and the synchronisation of one."""
    pairs, start = gather_rows(torch.stack([first, second], dim=1), group)
    return pairs[:, 0], pairs[:, 1], start


def ddp_reduce(losses: Tensor, reduction: str, group: "dist.ProcessGroup") -> Tensor:
    """Reduces this rank's losses so that the mean over ranks, which DDP takes, is the global loss."""
    if reduction == "mean":
        return ddp_mean(losses.sum(), losses.shape[0], group)
    return losses if reduction == "none" else losses.sum() * group.size()


def all_reduce_sum(x: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    """The sum of every rank's `x`, with no gradient."""
    if group is None:
        return x.detach()
    summed = x.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(summed, group=group)
    return summed


def ddp_mean(local_sum: Tensor, local_count: int, group: "dist.ProcessGroup | None") -> Tensor:
    """`local_sum * world_size / global_count`, whose mean over ranks is the global mean. 0 if empty."""
    if group is None:
        return local_sum / larger(local_count, 1)
    return local_sum * group.size() / all_reduce_sum(local_sum.new_full((), local_count), group).clamp(min=1)


def global_mean(local_mean: Tensor, local_count: int, group: "dist.ProcessGroup | None") -> Tensor:
    """The mean (K,) of all ranks' rows, from each rank's mean and count of rows. 0 if there are none."""
    if group is None:
        return local_mean
    sums = all_reduce_sum(torch.cat([local_mean, local_mean.new_ones(1)]) * local_count, group)
    return sums[:-1] / sums[-1].clamp(min=1)


def all_reduce_logsumexp(logs: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    """The logsumexp of `logs` over the ranks, with no gradient."""
    if group is None:
        return logs.detach()
    return torch.stack(_all_gather(logs.detach(), group)).logsumexp(0)
