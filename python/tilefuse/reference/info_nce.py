import torch
import torch.nn.functional as F
from torch import Tensor

from tilefuse.reference.precision import unit_rows, widen
from tilefuse.utils.distributed import ddp_reduce, gather_pairs, gather_rows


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
    in_batch: bool = False,
) -> Tensor:
    """InfoNCE from the whole matrix of logits. See `tilefuse.info_nce`."""

    def normalized(rows: Tensor) -> Tensor:
        return unit_rows(rows) if normalize else rows

    def losses_of(logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(widen(logits) / temperature, labels, reduction="none")

    queries, keys, start = None, None, 0  # gathered from all ranks
    if group is not None and symmetric:
        queries, keys, start = gather_pairs(query, key, group)
    elif group is not None and (negatives is None or in_batch):
        keys, start = gather_rows(key, group)
    query, key = normalized(query), normalized(key)
    labels = start + torch.arange(query.shape[0], device=query.device)

    if negatives is None or in_batch:
        candidates = key if keys is None else normalized(keys)
        if negatives is not None:
            candidates = torch.cat([candidates, normalized(negatives)])
        losses = losses_of(query @ candidates.T, labels)
    else:
        logits = [widen(query * key).sum(1, keepdim=True), widen(query @ normalized(negatives).T)]
        losses = losses_of(torch.cat(logits, dim=1), torch.zeros_like(labels))
    if symmetric:
        losses = (losses + losses_of(key @ (query if queries is None else normalized(queries)).T, labels)) / 2
    if group is not None:
        return ddp_reduce(losses, reduction, group)
    return losses if reduction == "none" else getattr(losses, reduction)()
