"""DINOv2's regulariser."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.ops import checks
from tilefuse.ops.knn import knn
from tilefuse.ops.koleo import koleo
from tilefuse.reference.precision import widen


class KoLeoLoss(nn.Module):
    """lightly's KoLeoLoss: minus the mean logarithm of each unit row's distance to its nearest other row.

    It runs on `tilefuse.koleo`, or for another norm than `p` = 2 on `tilefuse.knn`. One row alone gives 0.

    Args:
        p: the norm of the distance. The nearest row is the one of greatest cosine, whatever `p`.
        eps: keeps the logarithm of equal rows finite.
    """

    def __init__(self, p: float = 2, eps: float = 1e-8) -> None:
        super().__init__()
        if not eps >= 0:
            raise ValueError(f"eps must not be negative; got {eps}")
        self.p, self.eps = p, eps
        self.pairwise_distance = nn.PairwiseDistance(p, eps)

    def forward(self, x: Tensor) -> Tensor:
        """The loss of features (B, D)."""
        checks.Arguments().floats("x", x, "B", "D")
        if self.pairwise_distance.norm == 2 and self.eps > 0:
            return koleo(x, eps=self.eps)
        if x.shape[0] < 2:
            return widen(x).sum() * 0
        with torch.autocast(x.device.type, enabled=False):
            rows = F.normalize(widen(x), dim=1, eps=self.eps)
            first, second = knn(rows, rows, 2)[1].unbind(1)
            # A row need not be its own best match: an equal row may come before it.
            nearest = first.where(first != torch.arange(x.shape[0], device=x.device), second)
            gaps = rows - rows[nearest]
            gaps = gaps.where((gaps != 0).any(1, keepdim=True), 0)  # as in koleo, equal rows do not push
            return -(self.pairwise_distance(gaps, gaps.new_zeros(())) + self.eps).log().mean()
