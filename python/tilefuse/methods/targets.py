"""How a branch's outputs (B, outputs, h, w) answer for the channels (B, C, h, w) that it has not seen.

A target gives each place's loss (B, h, w), and an estimate of the channels. Both are in the branches' units.
"""

import functools

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.encoders.channels import LAB_UNIT
from tilefuse.utils.distributed import or_world
from tilefuse.views.color import rgb_to_lab

_COLOR_BIN, _LIGHTNESS_BIN = 10, 2  # in Lab's units
_ANNEALED = 0.38  # the colourisation paper's temperature, between dull and blotchy
_REGRESSION_WEIGHT = 10  # brings a squared error near a cross-entropy, for a branch that has both


class Regression(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.outputs = channels

    def forward(self, outputs: Tensor, truth: Tensor) -> Tensor:
        return _REGRESSION_WEIGHT * (outputs - truth).square().mean(1)

    def estimate(self, outputs: Tensor, vivid: bool = False) -> Tensor:
        return outputs


class Bins(nn.Module):
    """Classification among `centres` (K, C), which can hold two answers where a regression takes their mean.

    A truth is spread over the bins by a Gaussian of `spread`, or with 0 belongs to the nearest. `rebalance`
    is the share of the bins' frequencies in the mixture with even ones by which a place's loss is divided.
    """

    def __init__(self, centres: Tensor, spread: float = 0.0, rebalance: float = 0.0) -> None:
        super().__init__()
        self.outputs, self.spread, self.rebalance = len(centres), spread, rebalance
        self.centres: Tensor
        self.counts: Tensor
        self.register_buffer("centres", centres.clone())
        self.register_buffer("counts", torch.full((len(centres),), 1e-3))  # in batches, of the run so far

    def forward(self, outputs: Tensor, truth: Tensor) -> Tensor:
        logits, points = (x.movedim(1, -1).flatten(0, 2) for x in (outputs, truth))
        # Half the squared distance, negated, but for a term that all bins share.
        closeness = torch.addmm(-self.centres.square().sum(1) / 2, points, self.centres.T)
        nearest = closeness.argmax(1)
        shares = self._spread(closeness) if self.spread else None
        losses = F.cross_entropy(logits, nearest if shares is None else shares, reduction="none")
        if self.rebalance:
            seen = F.one_hot(nearest, self.outputs).to(points) if shares is None else shares
            if self.training:
                self._count(seen.mean(0))
            losses = losses * self._weights()[nearest]
        return losses.view(truth[:, 0].shape)

    def estimate(self, outputs: Tensor, vivid: bool = False) -> Tensor:
        """The expected value, without the favour that rebalancing does rare bins.

        `vivid` keeps that favour and leans to the likeliest bin, which errs more but looks better.
        """
        logits = outputs.movedim(1, -1)
        logits = logits / _ANNEALED if vivid else logits - self._weights().log()
        return (logits.softmax(-1) @ self.centres).movedim(-1, 1)

    def _spread(self, closeness: Tensor) -> Tensor:
        exponents = (closeness - closeness.amax(1, keepdim=True)) / self.spread**2
        return exponents.clamp(min=-30).softmax(1)  # subnormal shares would slow a CPU down

    def _count(self, seen: Tensor) -> None:
        if or_world(None) is not None:
            dist.all_reduce(seen.div_(dist.get_world_size()))
        self.counts += seen

    def _weights(self) -> Tensor:
        """For each bin, with a mean of 1 over the data."""
        frequencies = self.counts / self.counts.sum()
        weights = 1 / (self.rebalance * frequencies + (1 - self.rebalance) / self.outputs)
        return weights / (frequencies * weights).sum()


def color_bins(soft: bool = False, rebalance: float = 0.0) -> Bins:
    """The squares of a grid over ab that hold a colour of sRGB."""
    return Bins(_gamut() / LAB_UNIT, _COLOR_BIN / 2 / LAB_UNIT if soft else 0.0, rebalance)


def lightness_bins() -> Bins:
    return Bins(torch.arange(_LIGHTNESS_BIN / 2, 100, _LIGHTNESS_BIN)[:, None] / LAB_UNIT - 1)


@functools.cache
def _gamut() -> Tensor:
    levels = torch.linspace(0, 1, 52, dtype=torch.float64, device="cpu")
    ab = rgb_to_lab(torch.cartesian_prod(levels, levels, levels).T[..., None])[1:, :, 0]
    cells = torch.complex(*(ab / _COLOR_BIN).round()).numpy()
    return _COLOR_BIN * torch.view_as_real(torch.from_numpy(np.unique(cells))).float()
