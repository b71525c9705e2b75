"""A trained encoder as a frozen teacher for distillation."""

import math
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.encoders.tokens import image_and_patch_features
from tilefuse.utils.distributed import global_mean, group_or_world
from tilefuse.views import MEAN, STD

_LOGIT_STD = 1 / 8  # that of random cosines in 64 dimensions, which suits the usual temperatures


class FrozenTeacher(nn.Module):
    """Wraps a ViT or convnet. The student's crops are resized and renormalised to match its training."""

    statistics: Tensor

    def __init__(self, encoder: Any, grid: tuple[int, int]) -> None:
        super().__init__()
        self.encoder, self.grid = encoder.requires_grad_(False).eval(), grid
        teacher_stats = encoder.pretrained_cfg["mean"], encoder.pretrained_cfg["std"]
        self.register_buffer("statistics", torch.tensor([MEAN, STD, *teacher_stats]), persistent=False)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        """Returns pooled features (B, D), and the feature map resized to the student's grid (B, D, h, w)."""
        size = tuple(self.encoder.pretrained_cfg["input_size"][1:])
        mean, std, teacher_mean, teacher_std = self.statistics[..., None, None]
        crops = F.interpolate(crops, size, mode="bilinear", antialias=True)
        pooled, patches = image_and_patch_features(
            self.encoder, (crops * std + mean - teacher_mean) / teacher_std
        )
        return pooled, F.interpolate(patches.float(), self.grid, mode="bilinear", antialias=True)


class FixedHead(nn.Module):
    """An untrained head for a teacher that has none: centred features and fixed random prototypes.

    Similar features get similar distributions over the prototypes, and the student learns that structure.
    """

    weight: Tensor

    def __init__(self, width: int, prototypes: int) -> None:
        super().__init__()
        self.register_buffer("weight", F.normalize(torch.randn(prototypes, width)))

    def forward(self, features: Tensor) -> Tensor:
        features = features.float()
        centred = features - global_mean(features.mean(0), len(features), group_or_world(None))
        return F.normalize(centred) * _LOGIT_STD * math.sqrt(features.shape[1])
