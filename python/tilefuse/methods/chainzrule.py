"""ChainzRule's training: cross-entropy plus DREG, a penalty on each layer's sensitivity to the input."""

import torch.nn.functional as F
from torch import Tensor

from tilefuse.methods.base import Method
from tilefuse.nn import ChainzRule


class DREG(Method):
    """Trains on batches of `(rows, labels)`. With a `strength` of 0 the Jacobian stream does not run."""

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
