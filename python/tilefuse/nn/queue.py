"""A queue of past keys, which serve as negatives."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.nn.buffers import as_normal_tensor
from tilefuse.ops import checks
from tilefuse.utils.checks import check_integer
from tilefuse.utils.distributed import all_reduce_sum, gather_rows, group_or_world
from tilefuse.utils.sizes import smaller


class Queue(nn.Module):
    """A FIFO queue of past keys, which serve as negatives. It starts full of random unit rows.

    Compute the loss before `enqueue`, so that a query's own key is not among its negatives. The backward
    pass may come after it.

    Paper: He et al., 2020, "Momentum Contrast for Unsupervised Visual Representation Learning".

    Args:
        size: the number of rows. It need not be a multiple of the batch size, nor as large.
        width: D. If None, the first keys or a loaded state set it.
        gather_distributed: keep the same queue on all ranks. It starts as that of rank 0, and takes every
            rank's keys in rank order.
        group: the process group to gather from, if not the default one. It implies `gather_distributed`.

    Attributes:
        bank: (size, width), a ring buffer.
        bank_ptr: (1,), the index of the oldest row. Both are in the state_dict.

    Example:
        >>> import torch, tilefuse
        >>> queue = tilefuse.nn.Queue(64, 16)
        >>> query, key = torch.randn(2, 8, 16)
        >>> loss = tilefuse.info_nce(query, key, queue.negatives(key))
        >>> queue.enqueue(key)
        >>> torch.equal(queue.oldest_first()[-8:], key)
        True
    """

    bank: Tensor
    bank_ptr: Tensor

    def __init__(
        self,
        size: int,
        width: int | None = None,
        *,
        gather_distributed: bool = False,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        check_integer("size", size, least=0)
        if width is not None:
            check_integer("width", width, least=1)
        self.gather_distributed, self.group = gather_distributed or group is not None, group
        self._ranks_agree = False
        self.register_buffer("bank", _random_unit_rows(size, width or 0), persistent=size > 0)
        self.register_buffer("bank_ptr", torch.zeros(1, dtype=torch.int64), persistent=size > 0)

    def negatives(self, like: Tensor) -> Tensor:
        """The rows (size, D) in the dtype of `like` (B, D). If no cast is needed, this is `bank` itself."""
        self._prepare(like)
        return self.bank.to(like.dtype)

    @torch.no_grad()
    def enqueue(self, keys: Tensor) -> None:
        """Overwrites the oldest rows with `keys` (B, D). They are not normalised."""
        group = self._prepare(keys)
        size = self.bank.shape[0]
        if size == 0:
            return
        keys = keys.detach().to(self.bank.dtype)
        if group is not None:
            keys, _ = gather_rows(keys, group)
        count = keys.shape[0]
        kept = smaller(count, size)
        newest = torch.arange(kept, device=keys.device) + (count - kept)
        self.bank.index_copy_(0, (self.bank_ptr + newest) % size, keys.index_select(0, newest))
        self.bank_ptr.add_(count).remainder_(size)

    def oldest_first(self) -> Tensor:
        """A copy (size, D) of the rows, from the oldest to the newest."""
        size = self.bank.shape[0]
        return self.bank[(self.bank_ptr + torch.arange(size, device=self.bank.device)) % size]

    def extra_repr(self) -> str:
        return f"size={self.bank.shape[0]}, width={self.bank.shape[1] or None}"

    def _prepare(self, keys: Tensor) -> "torch.distributed.ProcessGroup | None":
        """Matches the queue to the width and device of `keys`. Returns the group to gather from, if any."""
        size, width = self.bank.shape
        checks.Arguments(**{"D": width} if width else {}).floats("keys", keys, "B", "D")
        group = group_or_world(self.group) if self.gather_distributed else None
        if width == 0:
            self.bank = as_normal_tensor(_random_unit_rows(size, keys.shape[1]).to(self.bank))
        if self.bank.device != keys.device:
            self.bank, self.bank_ptr = (
                as_normal_tensor(x.to(keys.device)) for x in (self.bank, self.bank_ptr)
            )
        if group is not None and not self._ranks_agree:
            for state in (self.bank, self.bank_ptr):
                state.copy_(all_reduce_sum(state if group.rank() == 0 else torch.zeros_like(state), group))
            self._ranks_agree = True
        return group

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        size, width = self.bank.shape
        saved = state_dict.get(prefix + "bank")
        # A width of 0, here or in the saved state, means that it is not set yet.
        if isinstance(saved, Tensor) and saved.ndim == 2 and saved.shape[0] == size:
            if width == 0:
                self.bank = as_normal_tensor(self.bank.new_empty(saved.shape))
            elif saved.shape[1] == 0:
                state_dict[prefix + "bank"] = _random_unit_rows(size, width).to(self.bank)
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _random_unit_rows(size: int, width: int) -> Tensor:
    return F.normalize(torch.randn(size, width), dim=1)
