"""DREG: training a ChainzRule network with a penalty on its Jacobians."""

import torch.nn.functional as F
from torch import Tensor

from tilefuse.methods.base import Method
from tilefuse.nn import ChainzRule


class DREG(Method):
    """Cross-entropy plus DREG, a penalty on each layer's Jacobian with respect to the input.

    ChainzRule, arXiv 2605.24340. A batch is `(rows, labels)`, of shapes (B, in_features) and (B,).

    Args:
        network: The classifier.
        strength: The penalty's weight. At 0, the Jacobians are not computed.

    Example:
        >>> import torch
        >>> from tilefuse.methods import DREG
        >>> from tilefuse.nn import ChainzRule
        >>> network, rows, labels = ChainzRule(5, [8, 8], 3), torch.randn(16, 5), torch.randint(3, (16,))
        >>> bool(DREG(network, strength=0.1)(rows, labels) > DREG(network, strength=0)(rows, labels))
        True
    """

    def __init__(self, network: ChainzRule, *, strength: float = 3e-3) -> None:
        super().__init__()
        if not strength >= 0:
            raise ValueError(f"strength must be 0 or more; got {strength}")
        self.network, self.strength = network, strength

    def forward(self, rows: Tensor, labels: Tensor) -> Tensor:
        if self.strength == 0:
            return F.cross_entropy(self.network(rows), labels)
        logits, penalty = self.network(rows, return_penalty=True)
        return F.cross_entropy(logits, labels) + self.strength * penalty
