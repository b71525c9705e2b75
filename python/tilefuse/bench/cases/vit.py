"""The sizes that the MAE cases share: ViT-B/16 on 224×224 images, with three quarters of the patches hidden.

On a GPU their batches are large, so that a step outlasts its launches and does not fit the cache.
"""

import torch
from torch import Tensor

CHANNELS = 3
PIXELS = 224
PATCH = 16
SIDE = PIXELS // PATCH
LENGTH = SIDE * SIDE
KEPT = LENGTH // 4
PATCH_VALUES = CHANNELS * PATCH * PATCH
WIDTH = 768
DECODER_WIDTH = 512


def flat_rows(keep: Tensor) -> Tensor:
    """Where the kept tokens lie among all B·L. Indexing whole rows is faster than gather and scatter."""
    return (keep + torch.arange(0, len(keep) * LENGTH, LENGTH, device=keep.device)[:, None]).flatten()


def cut(images: Tensor) -> Tensor:
    """A view of the patches: (B, rows, columns, C, P, P)."""
    return images.view(-1, CHANNELS, SIDE, PATCH, SIDE, PATCH).permute(0, 2, 4, 1, 3, 5)
