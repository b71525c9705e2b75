"""The supervised contrastive loss."""

import torch
from torch import Tensor, nn

from tilefuse.ops import checks
from tilefuse.ops.supcon import supcon
from tilefuse.reference.supcon import reduce_anchors
from tilefuse.utils.distributed import gather_labelled


class SupConLoss(nn.Module):
    """The supervised contrastive loss. A drop-in for pytorch-metric-learning's, on `tilefuse.supcon`.

    As there, the mean is over the anchors whose loss is above 0, and a batch of one label gives 0.
    Its miners' index tuples, reference embeddings, distances, reducers and regularisers are not taken.

    Paper: Khosla et al., 2020, "Supervised Contrastive Learning".

    Args:
        temperature: a positive number, or an nn.Parameter of one element, which is learnt.
        group: a process group, whose ranks' rows form one batch.

    Example:
        >>> import torch
        >>> from tilefuse.nn import SupConLoss
        >>> round(SupConLoss()(torch.eye(3), torch.tensor([7, 7, 2])).item(), 3)  # log(2)
        0.693
    """

    def __init__(
        self, temperature: float | Tensor = 0.1, *, group: "torch.distributed.ProcessGroup | None" = None
    ) -> None:
        super().__init__()
        self.temperature, self.group = temperature, group

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """The loss of embeddings (N, D) and their labels (N,), which may be on another device."""
        checks.Arguments().floats("embeddings", embeddings, "N", "D")
        checks.local_tensor("labels", labels)
        labels = labels.to(embeddings.device)
        if labels.is_floating_point():  # compared by their bits; adding 0 turns -0 into 0
            labels = (labels.double() + 0.0).view(torch.int64)
        losses = supcon(embeddings, labels, temperature=self.temperature, reduction="none", group=self.group)
        _, all_labels, _ = gather_labelled(embeddings.detach()[:, :1], labels, self.group)
        return reduce_anchors(losses, losses > 0, "mean", self.group) * (all_labels != all_labels[:1]).any()

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}"
