"""DINOv2's regulariser."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.ops import checks
from tilefuse.ops.knn import knn
from tilefuse.ops.koleo import koleo
from tilefuse.reference.precision import widen


class KoLeoLoss(nn.Module):
    """The KoLeo regulariser. A drop-in for lightly's `KoLeoLoss`, on `tilefuse.koleo`.

    For features (B, D), the loss is `-log(distance + eps).mean()`, where `distance` is from each
    L2-normalised row to its nearest other row. For `p` other than 2 it runs on `tilefuse.knn`.

    Differences from lightly:

    - One row alone gives 0. In lightly it is its own neighbour.
    - Equal rows give each other no gradient. In lightly it is of the order of 1 / eps.

    Paper: Sablayrolles et al., 2019, "Spreading Vectors for Similarity Search".

    Args:
        p: the norm of the distance. The nearest row is the one of greatest cosine, whatever `p`.
        eps: keeps the logarithm finite for equal rows.

    Example:
        >>> import torch
        >>> from tilefuse.nn import KoLeoLoss
        >>> round(KoLeoLoss()(torch.tensor([[1.0, 0.0], [-1.0, 0.0]])).item(), 3)  # -log(2)
        -0.693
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
            differences = rows - rows[nearest]
            # As in koleo, equal rows give each other no gradient.
            differences = differences.where((differences != 0).any(1, keepdim=True), 0)
            return -(self.pairwise_distance(differences, differences.new_zeros(())) + self.eps).log().mean()
