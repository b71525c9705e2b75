import torch
import torch.nn.functional as F
from torch import Tensor

from tilefuse.reference.precision import unit_rows, widen
from tilefuse.utils.distributed import ddp_reduce, gather_rows


def siglip_loss(
    a: Tensor,
    b: Tensor,
    *,
    scale: float | Tensor,
    bias: float | Tensor = 0.0,
    reduction: str = "mean",
    normalize: bool = True,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """SigLIP's loss from the whole matrix of logits. See `tilefuse.siglip_loss`."""
    b, start = (b, 0) if group is None else gather_rows(b, group)
    if normalize:
        a, b = unit_rows(a), unit_rows(b)
    logits = widen(a @ b.T) * scale + bias
    rows, columns = (torch.arange(x.shape[0], device=a.device) for x in (a, b))
    losses = -F.logsigmoid(torch.where(start + rows[:, None] == columns, logits, -logits)).sum(1)
    if group is not None:
        return ddp_reduce(losses, reduction, group)
    return losses if reduction == "none" else getattr(losses, reduction)()
