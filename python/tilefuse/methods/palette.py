"""Colours as classes."""

import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.utils.distributed import or_world
from tilefuse.utils.extras import train_extra

_MOST_SAMPLES = 2**15


class Palette(nn.Module):
    """`bins` colours of Lab's ab plane, found by k-means in the first colours that it meets, on all ranks."""

    centers: Tensor

    def __init__(self, bins: int) -> None:
        super().__init__()
        self.register_buffer("centers", torch.zeros(bins, 2))
        self._fitted = False  # saves asking the device at each step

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

        shares = [colors[:: 1 + len(colors) // _MOST_SAMPLES].cpu().double()]
        if (group := or_world(None)) is not None:
            shares = shares * group.size()
            dist.all_gather_object(shares, shares[0])
        sample = torch.cat(shares)
        sample = sample.repeat(-(-len(self.centers) // len(sample)), 1)
        with warnings.catch_warnings(action="ignore"):  # of fewer colours than bins, which does no harm
            found = KMeans(len(self.centers), n_init=1, random_state=0).fit(sample.numpy())
        self.centers.copy_(torch.from_numpy(found.cluster_centers_))
