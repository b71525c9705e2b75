from torch import Tensor

from tilefuse import _C
from tilefuse.backends.native.runtime import empty


def balance(logits: Tensor, temperature: Tensor, iterations: int) -> Tensor:
    assignments = empty(logits.shape)
    _C.sinkhorn(logits, temperature.item(), iterations, assignments)
    return assignments


def column_logs(logits: Tensor, offsets: Tensor | None, temperature: Tensor) -> Tensor:
    logs = empty(logits.shape[1:])
    offsets = None if offsets is None else offsets.contiguous()
    _C.sinkhorn_column_logs(logits, offsets, temperature.item(), logs)
    return logs


def assign(logits: Tensor, offsets: Tensor, temperature: Tensor) -> Tensor:
    assignments, offsets = empty(logits.shape), offsets.contiguous()
    _C.sinkhorn_assign(logits, offsets, temperature.item(), assignments)
    return assignments
