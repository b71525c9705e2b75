"""SimCLR's loss and, with a memory bank, MoCo's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tilefuse.nn.queue import Queue
from tilefuse.ops import checks
from tilefuse.ops.info_nce import info_nce
from tilefuse.ops.nt_xent import nt_xent
from tilefuse.reference.precision import unit_rows, widen
from tilefuse.utils.checks import check_integer
from tilefuse.utils.distributed import group_or_world


class MemoryBank(Queue):
    """A `Queue` with the interface of lightly's MemoryBankModule. It also loads that one's empty state."""

    feature_dim_first = True

    def __init__(
        self,
        size: int | Sequence[int],
        gather_distributed: bool = False,
        *,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        sizes = tuple(size) if isinstance(size, Sequence) else (size,)
        if len(sizes) not in (1, 2):
            raise ValueError(f"memory_bank_size must be a number of rows or (rows, width); got {size}")
        for number in sizes:
            check_integer("memory_bank_size", number, least=0)
        width = sizes[1] if len(sizes) == 2 and sizes[0] else None
        super().__init__(sizes[0], width, gather_distributed=gather_distributed, group=group)
        self.size = sizes

    def forward(
        self, output: Tensor, labels: Tensor | None = None, update: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """`output`, and a copy (D, size) of the bank as it was before `update` enqueued `output`."""
        if self.size[0] == 0:
            return output, None
        self._prepare(output)
        before = self.bank.clone()
        if update:
            self.enqueue(output)
        return output, before.T if self.feature_dim_first else before

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if any(key.startswith(prefix) for key in state_dict):
            super()._load_from_state_dict(state_dict, prefix, *rest)


class NTXentLoss(nn.Module):
    """SimCLR's loss or, with a memory bank, MoCo's. A drop-in for lightly's `NTXentLoss`.

    It runs on `tilefuse.nt_xent` or, with a bank, on `tilefuse.info_nce`.

    Differences from lightly:

    - Keys that pass the end of the bank wrap round, where lightly drops them.
    - The state_dict has `memory_bank.bank` and `memory_bank.bank_ptr`. A state without them loads
      strictly, and lightly needs `strict=False` to load this one.
    - `memory_bank_size` needs no width: the first batch, or a loaded state, sets it.
    - With `gather_distributed`, every rank's bank starts as that of rank 0.
    - Of `cross_entropy`, only the `reduction` may be changed.
    - A negative temperature raises ValueError.

    As in lightly, `.to(torch.bfloat16)` rounds the bank and every later key. Leave the module in float32:
    it takes inputs of any dtype.

    Paper: Chen et al., 2020, "A Simple Framework for Contrastive Learning of Visual Representations".

    Args:
        temperature: a positive number, or an nn.Parameter of one element, which is learnt.
        memory_bank_size: 0 takes the negatives from the batch. (rows, width), or rows alone, takes them from
            a queue of past `out1`. Every call whose `out0` needs a gradient enqueues its `out1`.
        gather_distributed: take negatives, or fill the bank, from all ranks.
        group: the process group to gather from, if not the default one. It implies `gather_distributed`.

    Example:
        >>> import torch
        >>> from tilefuse.nn import NTXentLoss
        >>> round(NTXentLoss(temperature=0.5)(torch.eye(4), torch.eye(4)).item(), 3)
        0.594
        >>> moco = NTXentLoss(temperature=0.2, memory_bank_size=(64, 16))
        >>> loss = moco(torch.randn(8, 16, requires_grad=True), torch.randn(8, 16))
        >>> moco.memory_bank.bank_ptr
        tensor([8])
    """

    def __init__(
        self,
        temperature: float | Tensor = 0.5,
        memory_bank_size: int | Sequence[int] = 0,
        gather_distributed: bool = False,
        *,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        self.eps = 1e-8
        if not temperature >= self.eps:
            raise ValueError(f"temperature must be at least {self.eps}; got {temperature}")
        if gather_distributed and not torch.distributed.is_available():
            raise ValueError("gather_distributed needs a build of PyTorch with torch.distributed")
        self.memory_bank = MemoryBank(memory_bank_size, gather_distributed, group=group)
        self.temperature = temperature
        self.gather_distributed, self.group = gather_distributed or group is not None, group
        self.cross_entropy = nn.CrossEntropyLoss()  # never called: it holds the reduction, as in lightly

    def forward(self, out0: Tensor, out1: Tensor) -> Tensor:
        """The loss of two views, (B, D) each. With a bank, `out0` holds the queries and `out1` the keys."""
        arguments = checks.Arguments()
        arguments.floats("out0", out0, "B", "D")
        arguments.floats("out1", out1, "B", "D")
        options: dict[str, Any] = {
            "temperature": self.temperature,
            "reduction": self._reduction(),
            "group": group_or_world(self.group) if self.gather_distributed else None,
        }
        if self.memory_bank.size[0] == 0:
            return nt_xent(out0, out1, **options)
        loss = info_nce(out0, out1, self.memory_bank.negatives(out0), **options)
        if out0.requires_grad and torch.is_grad_enabled():
            self.memory_bank.enqueue(unit_rows(widen(out1.detach())))
        return loss

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}, gather_distributed={self.gather_distributed}"

    def _reduction(self) -> str:
        criterion = self.cross_entropy
        plain = type(criterion) is nn.CrossEntropyLoss and criterion.weight is None
        if not plain or criterion.label_smoothing:
            raise ValueError("no logits are stored, so of cross_entropy only the reduction may be changed")
        return criterion.reduction
