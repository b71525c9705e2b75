"""A head for classes that have an order."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.reference.precision import widen
from tilefuse.utils.checks import check_integer

_LEAST_GAP = 1e-4  # between thresholds, so that no class has probability 0


class OrdinalHead(nn.Module):
    """(..., in_features) -> log-probabilities (..., classes), by P(class <= k) = sigmoid(t_k - score).

    The score is linear in the features, and the learned thresholds t_k always rise. Log-probabilities are
    their own log-softmax, so the loss is `F.cross_entropy`, as for a linear head.

    >>> model = ChainzRule(768, [128, 128])
    >>> model.head = OrdinalHead(128, 5)
    """

    def __init__(
        self,
        in_features: int,
        classes: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_integer("classes", classes, least=2)
        self.score = nn.Linear(in_features, 1, device=device, dtype=dtype)
        self.gaps = nn.Parameter(torch.empty(classes - 2, device=device, dtype=dtype))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """At a score of 0, all classes start equally likely."""
        classes = len(self.gaps) + 2
        thresholds = (torch.arange(1, classes) / classes).logit()
        self.gaps.copy_(thresholds.diff().log())

    def forward(self, features: Tensor) -> Tensor:
        gaps = widen(self.gaps).exp() + _LEAST_GAP
        thresholds = F.pad(gaps.cumsum(0), (1, 0)) - gaps.sum() / 2
        margins = thresholds - widen(self.score(features))
        # sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)), in which nothing cancels.
        below, above = F.pad(F.logsigmoid(margins), (0, 1)), F.pad(F.logsigmoid(-margins), (1, 0))
        return below + above + F.pad((-(-gaps).expm1()).log(), (1, 1))
