"""The cumulative-logit head for ordinal classification."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.reference.precision import widen
from tilefuse.utils.checks import check_integer

_MIN_GAP = 1e-4  # between thresholds, so that no class has probability 0


class OrdinalHead(nn.Module):
    """A cumulative-logit head: P(class <= k) = sigmoid(t_k - score).

    The score is linear in the features, and the learned thresholds t_k are increasing by construction.
    The output is log-probabilities, which log-softmax leaves unchanged, so train it with `F.cross_entropy`
    as you would a linear head.

    Reference: McCullagh, 1980, "Regression Models for Ordinal Data".

    Args:
        in_features: The size of each input sample.
        classes: The number of classes, at least 2. Class 0 is the lowest.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Example:
        >>> import torch
        >>> from tilefuse.chainzrule import OrdinalHead
        >>> log_probs = OrdinalHead(16, classes=5)(torch.randn(8, 16))
        >>> log_probs.shape
        torch.Size([8, 5])
        >>> torch.allclose(log_probs.exp().sum(1), torch.ones(8))
        True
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
        """Resets the thresholds so that all classes are equally likely at a score of 0."""
        classes = len(self.gaps) + 2
        thresholds = (torch.arange(1, classes) / classes).logit()
        self.gaps.copy_(thresholds.diff().log())

    def forward(self, features: Tensor) -> Tensor:
        """Maps features (..., in_features) to log-probabilities (..., classes)."""
        gaps = widen(self.gaps).exp() + _MIN_GAP
        thresholds = F.pad(gaps.cumsum(0), (1, 0)) - gaps.sum() / 2
        margins = thresholds - widen(self.score(features))
        # sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)), which avoids cancellation.
        below, above = F.pad(F.logsigmoid(margins), (0, 1)), F.pad(F.logsigmoid(-margins), (1, 0))
        return below + above + F.pad((-(-gaps).expm1()).log(), (1, 1))
