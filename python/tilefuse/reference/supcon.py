import torch
from torch import Tensor

from tilefuse.reference.precision import unit_rows, widen
from tilefuse.utils.distributed import all_reduce_sum, gather_labelled


def supcon(
    features: Tensor,
    labels: Tensor,
    *,
    temperature: float | Tensor = 0.1,
    reduction: str = "mean",
    group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """The supervised contrastive loss from the whole matrix of logits. See `tilefuse.supcon`."""
    others, other_labels, start = gather_labelled(features, labels, group)
    anchors = unit_rows(features)
    logits = widen(anchors @ (anchors if group is None else unit_rows(others)).T) / temperature
    rows, columns = (torch.arange(x.shape[0], device=features.device) for x in (features, others))
    itself = start + rows[:, None] == columns
    positive = (labels[:, None] == other_labels) & ~itself
    # Not -inf, which would give a lone row NaN gradients.
    log_probabilities = logits.masked_fill(itself, torch.finfo(logits.dtype).min).log_softmax(1)
    counts = positive.sum(1)
    losses = torch.where(positive, -log_probabilities, 0).sum(1) / counts.clamp(min=1)
    return reduce_anchors(losses, counts > 0, reduction, group)


def reduce_anchors(
    losses: Tensor, counted: Tensor, reduction: str, group: "torch.distributed.ProcessGroup | None"
) -> Tensor:
    """As `ddp_reduce`, but the mean is over the rows where `counted` is 1. It is 0 if there are none."""
    if reduction == "none":
        return losses
    total = losses.sum() if group is None else losses.sum() * group.size()
    return (
        total if reduction == "sum" else total / all_reduce_sum(counted.sum().to(total), group).clamp(min=1)
    )
