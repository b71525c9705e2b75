"""A trained encoder as a frozen teacher for distillation."""

import math
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.encoders.inference import normalization
from tilefuse.encoders.tokens import image_and_patch_features
from tilefuse.utils.distributed import global_mean, group_or_world
from tilefuse.views.view import Color

_LOGIT_STD = 1 / 8  # that of random cosines in 64 dimensions, which suits the usual temperatures


class FrozenTeacher(nn.Module):
    """Takes the student's crops, normalised by `mean` and `std`, and converts them to the teacher's input.

    `size` is the input's side for a teacher that does not state its own.
    """

    statistics: Tensor

    def __init__(self, encoder: Any, size: int, mean: Color, std: Color) -> None:
        super().__init__()
        self.encoder = encoder.requires_grad_(False).eval()
        self.size = tuple(getattr(encoder, "pretrained_cfg", {}).get("input_size", (3, size, size))[1:])
        statistics = torch.tensor([mean, std, *normalization(encoder).values()])
        self.register_buffer("statistics", statistics, persistent=False)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, crops: Tensor, grid: tuple[int, int] | None = None) -> tuple[Tensor, ...]:
        """Returns pooled features (B, D) and, with `grid`, the feature map resized to it (B, C, h, w)."""
        mean, std, teacher_mean, teacher_std = self.statistics[..., None, None]
        crops = F.interpolate(crops, self.size, mode="bilinear", antialias=True)
        inputs = (crops * std + mean - teacher_mean) / teacher_std
        if grid is None:
            return (self.encoder(inputs),)
        pooled, patches = image_and_patch_features(self.encoder, inputs)
        return pooled, F.interpolate(patches.float(), grid, mode="bilinear", antialias=True)


def centered(features: Tensor) -> Tensor:
    """Features (B, D) in float32, less their mean over all ranks."""
    features = features.float()
    return features - global_mean(features.mean(0), len(features), group_or_world(None))


class FixedHead(nn.Module):
    """An untrained head for a teacher that has none: centred features and fixed random prototypes.

    Similar features get similar distributions over the prototypes, and the student learns that structure.
    """

    weight: Tensor

    def __init__(self, width: int, prototypes: int) -> None:
        super().__init__()
        self.register_buffer("weight", F.normalize(torch.randn(prototypes, width)))

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(centered(features)) * _LOGIT_STD * math.sqrt(features.shape[1])
