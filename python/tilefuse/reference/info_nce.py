import torch
import torch.nn.functional as F
from torch import Tensor

from tilefuse.distributed import gather_rows, reduce_share
from tilefuse.reference.precision import unit_rows, widen


def info_nce(
    query: Tensor,
    key: Tensor,
    negatives: Tensor | None = None,
    *,
    temperature: float | Tensor = 0.07,
    symmetric: bool = False,
    reduction: str = "mean",
    group: "torch.distributed.ProcessGroup | None" = None,
    normalize: bool = True,
) -> Tensor:
    """InfoNCE from the whole matrix of logits. See `tilefuse.info_nce`."""
    if normalize:
        query, key = unit_rows(query), unit_rows(key)
        negatives = None if negatives is None else unit_rows(negatives)

    def pick(anchors: Tensor, partners: Tensor) -> tuple[Tensor, int]:
        everyone, start = (partners, 0) if group is None else gather_rows(partners, group)
        if negatives is None:
            logits = widen(anchors @ everyone.T)
            answers = start + torch.arange(len(anchors), device=query.device)
        else:
            own = widen(anchors * partners).sum(1, keepdim=True)
            logits = torch.cat([own, widen(anchors @ negatives.T)], dim=1)
            answers = torch.zeros(len(anchors), dtype=torch.int64, device=query.device)
        return F.cross_entropy(logits / temperature, answers, reduction="none"), len(everyone)

    losses, total_rows = pick(query, key)
    if symmetric:
        losses = (losses + pick(key, query)[0]) / 2
    if group is not None:
        return reduce_share(losses, reduction, total_rows, group)
    return losses if reduction == "none" else getattr(losses, reduction)()
