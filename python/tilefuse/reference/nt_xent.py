import torch
import torch.nn.functional as F
from torch import Tensor

from tilefuse.reference.precision import unit_rows, widen
from tilefuse.utils.distributed import ddp_reduce, gather_rows


def nt_xent(
    a: Tensor,
    b: Tensor | None = None,
    *,
    temperature: float | Tensor = 0.5,
    reduction: str = "mean",
    group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """SimCLR's loss from the whole matrix of logits. See `tilefuse.nt_xent`."""
    rows = a if b is None else torch.stack([a, b], dim=1).flatten(0, 1)  # 2k and 2k+1 are a pair
    all_rows, start = (rows, 0) if group is None else gather_rows(rows, group)
    rows = unit_rows(rows)
    candidates = rows if group is None else unit_rows(all_rows)
    diagonal = start + torch.arange(len(rows), device=a.device)
    logits = widen(rows @ candidates.T) / temperature
    losses = F.cross_entropy(logits.scatter(1, diagonal[:, None], -torch.inf), diagonal ^ 1, reduction="none")
    if b is not None:
        losses = torch.cat([losses[0::2], losses[1::2]])
    if group is not None:
        return ddp_reduce(losses, reduction, group)
    return losses if reduction == "none" else getattr(losses, reduction)()
