from torch import Tensor

from tilefuse import _C
from tilefuse.native.runtime import array, empty


def column_logs(logits: Tensor, offsets: Tensor | None, temperature: Tensor) -> Tensor:
    logs = empty(logits.shape[1:])
    offsets = None if offsets is None else offsets.contiguous()
    _C.sinkhorn_column_logs(array(logits), array(offsets), temperature.item(), array(logs))
    return logs


def assign(logits: Tensor, offsets: Tensor, temperature: Tensor) -> Tensor:
    assignments, offsets = empty(logits.shape), offsets.contiguous()
    _C.sinkhorn_assign(array(logits), array(offsets), temperature.item(), array(assignments))
    return assignments
