"""Sample inputs for the contrastive losses."""

import math

import torch
from torch import Tensor


def correlated_views(batch: int, width: int) -> tuple[Tensor, Tensor]:
    """Two (B, D) tensors, similar enough for the positives to matter but not for the loss to vanish."""
    first = torch.randn(batch, width)
    return first, first / math.sqrt(width) + torch.randn(batch, width)
