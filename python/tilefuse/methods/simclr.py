"""SimCLR (Chen et al., 2020): each view of an image must pick the other view out of the batch."""

import torch
from torch import Tensor, nn

from tilefuse import nt_xent
from tilefuse.methods.base import Batch, Method
from tilefuse.views import Augmentation


class SimCLR(Method):
    """Trains on batches of `(images,)`. The encoder maps images (B, C, H, W) to features (B, width)."""

    def __init__(
        self,
        encoder: nn.Module,
        width: int,
        augment: Augmentation,
        *,
        projection_width: int = 128,
        temperature: float = 0.5,
    ) -> None:
        super().__init__()
        self.encoder, self.augment, self.temperature = encoder, augment, temperature
        self.projector = nn.Sequential(
            nn.Linear(width, width, bias=False),
            nn.BatchNorm1d(width),
            nn.ReLU(),
            nn.Linear(width, projection_width),
        )

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        (images,) = batch
        return (self.augment(images.repeat_interleave(2, dim=0), generator),)

    def forward(self, pairs: Tensor) -> Tensor:
        """The loss of `pairs` (2B, C, H, W), in which rows 2k and 2k+1 show the same image."""
        return nt_xent(self.projector(self.encoder(pairs)), temperature=self.temperature)
