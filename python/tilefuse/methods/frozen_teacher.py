"""A trained encoder as the teacher of a smaller one."""

import math
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.encoders.tokens import image_and_patch_features
from tilefuse.utils.distributed import or_world, whole_mean
from tilefuse.views import MEAN, STD

_SPREAD = 1 / 8  # of the logits: that of cosines in 64 dimensions, which suits the usual temperatures


class FrozenTeacher(nn.Module):
    """Any ViT or convnet, which sees the student's crops at its own size and in its own normalisation."""

    statistics: Tensor

    def __init__(self, encoder: Any, grid: tuple[int, int]) -> None:
        super().__init__()
        self.encoder, self.grid = encoder.requires_grad_(False).eval(), grid
        own = encoder.pretrained_cfg["mean"], encoder.pretrained_cfg["std"]
        self.register_buffer("statistics", torch.tensor([MEAN, STD, *own]), persistent=False)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        """Features of the images (B, D), and on the student's grid of patches (B, D, h, w)."""
        size = tuple(self.encoder.pretrained_cfg["input_size"][1:])
        mean, std, own_mean, own_std = self.statistics[..., None, None]
        crops = F.interpolate(crops, size, mode="bilinear", antialias=True)
        pooled, patches = image_and_patch_features(self.encoder, (crops * std + mean - own_mean) / own_std)
        return pooled, F.interpolate(patches.float(), self.grid, mode="bilinear", antialias=True)


class FixedHead(nn.Module):
    """A head for an encoder that comes with none: its centred features meet random prototypes.

    Features that are alike get like assignments, and that is what the student learns.
    """

    weight: Tensor

    def __init__(self, width: int, prototypes: int) -> None:
        super().__init__()
        self.register_buffer("weight", F.normalize(torch.randn(prototypes, width)))

    def forward(self, features: Tensor) -> Tensor:
        features = features.float()
        centred = features - whole_mean(features.mean(0), len(features), or_world(None))
        return F.normalize(centred) * _SPREAD * math.sqrt(features.shape[1])

    def prototypes(self) -> Tensor:
        return self.weight
