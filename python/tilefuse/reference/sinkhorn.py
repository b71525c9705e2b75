import torch
from torch import Tensor

from tilefuse.reference.precision import widen
from tilefuse.utils.distributed import all_reduce_logsumexp


def sinkhorn(
    logits: Tensor,
    *,
    temperature: float | Tensor = 0.05,
    iterations: int = 3,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """Columns and rows normalised in turn, in log space. See `tilefuse.sinkhorn`."""
    logs = (widen(logits) / temperature).detach()
    for _ in range(iterations):
        logs = (logs - all_reduce_logsumexp(logs.logsumexp(0), group)).log_softmax(1)
    return logs.exp()


def sinkhorn_center(
    logits: Tensor,
    *,
    temperature: float | Tensor = 0.05,
    iterations: int = 3,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """The sum of the offsets that `sinkhorn` subtracts from each column. See `tilefuse.sinkhorn_center`."""
    logs = (widen(logits) / temperature).detach()
    offsets = all_reduce_logsumexp(logs.logsumexp(0), group)
    for _ in range(iterations - 1):
        offsets = offsets + all_reduce_logsumexp((logs - offsets).log_softmax(1).logsumexp(0), group)
    return (offsets * temperature).detach()
