"""Quantising colours to classes by k-means."""

import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.utils.distributed import group_or_world
from tilefuse.utils.extras import train_extra

_MAX_SAMPLES = 2**15


class Palette(nn.Module):
    """`bins` centres in Lab's ab plane, fitted by k-means to the first batch of all processes."""

    centers: Tensor

    def __init__(self, bins: int) -> None:
        super().__init__()
        self.register_buffer("centers", torch.zeros(bins, 2))
        self._fitted = False  # avoids a device sync at each step

    def forward(self, colors: Tensor) -> Tensor:
        """(..., 2) -> the nearest centres, one-hot (..., bins)."""
        if not self._fitted and not self.centers.any():
            self._fit(colors.detach().reshape(-1, 2))
        self._fitted = True
        nearest = (colors[..., None, :] - self.centers).square().sum(-1).argmin(-1)
        return F.one_hot(nearest, len(self.centers)).to(colors.dtype)

    def _fit(self, colors: Tensor) -> None:
        with train_extra():
            from sklearn.cluster import KMeans

        per_rank = [colors[:: 1 + len(colors) // _MAX_SAMPLES].cpu().double()]
        if (group := group_or_world(None)) is not None:
            per_rank = per_rank * group.size()
            dist.all_gather_object(per_rank, per_rank[0])
        sample = torch.cat(per_rank)
        sample = sample.repeat(-(-len(self.centers) // len(sample)), 1)
        with warnings.catch_warnings(action="ignore"):  # fewer distinct colours than bins is harmless
            kmeans = KMeans(len(self.centers), n_init=1, random_state=0).fit(sample.numpy())
        self.centers.copy_(torch.from_numpy(kmeans.cluster_centers_))
