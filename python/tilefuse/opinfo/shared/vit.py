"""Sizes and helpers of the MAE ops. The default is ViT-B/16 on 224×224 images with 75% of patches masked.

Their GPU cases have large batches, so that a step takes longer than its launches and exceeds the cache.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

CHANNELS = 3


@dataclass(frozen=True)
class Vit:
    side: int = 14  # in patches
    patch: int = 16
    width: int = 768

    @property
    def pixels(self) -> int:
        return self.side * self.patch

    @property
    def length(self) -> int:
        return self.side**2

    @property
    def kept(self) -> int:
        return self.length // 4

    @property
    def patch_values(self) -> int:
        return CHANNELS * self.patch**2


BASE = Vit()
DECODER = Vit(width=512)
# For each width of benchmarks/sweep.py, a patch size with about that many values per patch.
SWEEP_PATCH_SIZES = {16: 2, 50: 4, 128: 7, 131: 7, 256: 8, 1031: 14, 2048: 16}


def flat_indices(keep: Tensor, length: int) -> Tensor:
    """`keep` (B, K) as indices into the B·L rows. Indexing rows is faster than gather and scatter."""
    return (keep + torch.arange(0, keep.shape[0] * length, length, device=keep.device)[:, None]).flatten()


def patchify(images: Tensor, patch: int) -> Tensor:
    """A view of the patches: (B, rows, columns, C, P, P)."""
    side = images.shape[3] // patch
    return images.view(-1, CHANNELS, side, patch, side, patch).permute(0, 2, 4, 1, 3, 5)


def random_keep(batch: int, length: int, kept: int) -> Tensor:
    """(B, K) token indices, distinct within each row."""
    return torch.rand(batch, length).argsort(1)[:, :kept].contiguous()
