import torch
import torch.nn.functional as F
from torch import Tensor

from tilefuse.reference.precision import unit_rows, widen
from tilefuse.utils.distributed import gather_pairs, gather_rows, reduce_share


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

    def prepared(rows: Tensor) -> Tensor:
        return unit_rows(rows) if normalize else rows

    def pick(logits: Tensor, answers: Tensor) -> Tensor:
        return F.cross_entropy(widen(logits) / temperature, answers, reduction="none")

    queries, keys, start = None, None, 0  # all ranks'
    if group is not None and symmetric:
        queries, keys, start = gather_pairs(query, key, group)
    elif group is not None and negatives is None:
        keys, start = gather_rows(key, group)
    query, key = prepared(query), prepared(key)
    own = start + torch.arange(query.shape[0], device=query.device)

    if negatives is None:
        losses = pick(query @ (key if keys is None else prepared(keys)).T, own)
    else:
        logits = [widen(query * key).sum(1, keepdim=True), widen(query @ prepared(negatives).T)]
        losses = pick(torch.cat(logits, dim=1), torch.zeros_like(own))
    if symmetric:
        losses = (losses + pick(key @ (query if queries is None else prepared(queries)).T, own)) / 2
    if group is not None:
        return reduce_share(losses, reduction, group)
    return losses if reduction == "none" else getattr(losses, reduction)()
