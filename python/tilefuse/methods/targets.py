"""Losses for cross-channel prediction: regression, and classification over quantised values.

A target compares a decoder's outputs (B, outputs, h, w) with the true channels (B, C, h, w). `forward`
returns the per-pixel loss (B, h, w), and `estimate` the predicted channels. Channels are scaled like a
`ChannelEncoder`'s branch inputs.
"""

import functools

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.encoders.channels import LAB_UNIT
from tilefuse.utils.distributed import group_or_world
from tilefuse.views.color import rgb_to_lab

_COLOR_BIN, _LIGHTNESS_BIN = 10, 2  # in Lab's units
_ANNEALING_TEMPERATURE = 0.38  # of the colourisation paper's annealed mean
_REGRESSION_WEIGHT = 10  # puts the squared error on a cross-entropy's scale, for a branch that has both


class Regression(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.outputs = channels

    def forward(self, outputs: Tensor, truth: Tensor) -> Tensor:
        return _REGRESSION_WEIGHT * (outputs - truth).square().mean(1)

    def estimate(self, outputs: Tensor, vivid: bool = False) -> Tensor:
        return outputs


class Bins(nn.Module):
    """Classification over quantised values. Unlike regression, it can represent a multimodal prediction.

    Args:
        centres: The bins' centres, (K, C).
        spread: The standard deviation of the Gaussian that makes soft labels. 0 labels the nearest bin.
        rebalance: λ in the class weights 1 / (λ · frequency + (1 - λ) / K). 0 disables rebalancing.
    """

    def __init__(self, centres: Tensor, spread: float = 0.0, rebalance: float = 0.0) -> None:
        super().__init__()
        self.outputs, self.spread, self.rebalance = len(centres), spread, rebalance
        self.centres: Tensor
        self.counts: Tensor
        self.register_buffer("centres", centres.clone())
        self.register_buffer("counts", torch.full((len(centres),), 1e-3))  # sum of the batches' frequencies

    def forward(self, outputs: Tensor, truth: Tensor) -> Tensor:
        logits, points = (x.movedim(1, -1).flatten(0, 2) for x in (outputs, truth))
        # -|point - centre|² / 2, up to a term that is the same for all bins.
        closeness = torch.addmm(-self.centres.square().sum(1) / 2, points, self.centres.T)
        nearest = closeness.argmax(1)
        soft_labels = self._soft_labels(closeness) if self.spread else None
        losses = F.cross_entropy(logits, nearest if soft_labels is None else soft_labels, reduction="none")
        if self.rebalance:
            labels = F.one_hot(nearest, self.outputs).to(points) if soft_labels is None else soft_labels
            if self.training:
                self._update_counts(labels.mean(0))
            losses = losses * self._class_weights()[nearest]
        return losses.view(truth[:, 0].shape)

    def estimate(self, outputs: Tensor, vivid: bool = False) -> Tensor:
        """Returns the expected value, corrected for rebalancing's bias towards rare bins.

        With `vivid`, returns the uncorrected annealed mean, which has a larger error but looks better.
        """
        logits = outputs.movedim(1, -1)
        logits = logits / _ANNEALING_TEMPERATURE if vivid else logits - self._class_weights().log()
        return (logits.softmax(-1) @ self.centres).movedim(-1, 1)

    def _soft_labels(self, closeness: Tensor) -> Tensor:
        exponents = (closeness - closeness.amax(1, keepdim=True)) / self.spread**2
        return exponents.clamp(min=-30).softmax(1)  # subnormal numbers are slow on a CPU

    def _update_counts(self, frequencies: Tensor) -> None:
        if group_or_world(None) is not None:
            dist.all_reduce(frequencies.div_(dist.get_world_size()))
        self.counts += frequencies

    def _class_weights(self) -> Tensor:
        """A weight (K,) for each bin, normalised to a mean of 1 over the data."""
        frequencies = self.counts / self.counts.sum()
        weights = 1 / (self.rebalance * frequencies + (1 - self.rebalance) / self.outputs)
        return weights / (frequencies * weights).sum()


def color_bins(soft: bool = False, rebalance: float = 0.0) -> Bins:
    """Bins for the cells of a 10-unit grid over ab that lie in the sRGB gamut."""
    return Bins(_gamut() / LAB_UNIT, _COLOR_BIN / 2 / LAB_UNIT if soft else 0.0, rebalance)


def lightness_bins() -> Bins:
    return Bins(torch.arange(_LIGHTNESS_BIN / 2, 100, _LIGHTNESS_BIN)[:, None] / LAB_UNIT - 1)


@functools.cache
def _gamut() -> Tensor:
    levels = torch.linspace(0, 1, 52, dtype=torch.float64, device="cpu")
    ab = rgb_to_lab(torch.cartesian_prod(levels, levels, levels).T[..., None])[1:, :, 0]
    cells = torch.complex(*(ab / _COLOR_BIN).round()).numpy()
    return _COLOR_BIN * torch.view_as_real(torch.from_numpy(np.unique(cells))).float()
