"""Trains several ChainzRule networks as one batch, and merges them into one wide network."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.chainzrule.networks import BoundedChainzRule, linear_head
from tilefuse.chainzrule.ordinal import OrdinalHead
from tilefuse.ops.poly import poly


class _StackedLayer(nn.Module):
    """One layer of M members. Activations are (B, M * width), a member after another."""

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.stack([x.weight for x in layers]))  # (M, width, inputs)
        self.bias = nn.Parameter(torch.cat([x.bias for x in layers]))
        if hasattr(layers[0], "coefficients"):
            self.coefficients = nn.Parameter(torch.cat([x.coefficients for x in layers]))

    def multiply(self, x: Tensor, shared: bool = False) -> Tensor:
        """With `shared`, all the members take the same `x`."""
        if shared:
            return F.linear(x, self.weight.flatten(0, 1))
        by_member = x.unflatten(1, (len(self.weight), -1)).transpose(0, 1)
        return (by_member @ self.weight.mT).transpose(0, 1).flatten(1)


class Ensemble(nn.Module):
    """M networks with the training interface of `BoundedChainzRule`.

    The dual stream carries one random direction v per row in place of the Jacobian J. |J v|² is an unbiased
    estimate of DREG's |J|² (Hutchinson, 1989), at the cost of a forward pass whatever the input's width.
    """

    gradient_penalty = 0.0

    def __init__(self, members: Sequence[Any]) -> None:
        super().__init__()
        self.size, self.dreg = len(members), members[0].dreg
        self.layers: Any = nn.ModuleList(map(_StackedLayer, zip(*(x.layers for x in members), strict=True)))
        self.head = _StackedLayer([linear_head(x) for x in members])
        self.link: Any = nn.Identity()
        if isinstance(members[0].head, OrdinalHead):  # the members share the thresholds
            self.link = copy.deepcopy(members[0].head)
            self.link.score = nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        """Returns (B, M + 1, outputs): each member's output, and then the merged network's."""
        scores, _ = self._dual_stream(x, None)
        return self.link(torch.cat([scores, scores.mean(1, keepdim=True)], dim=1))

    def forward_with_penalty(self, x: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor | float]:
        """Returns the members' outputs (B, M, outputs), and their mean weighted penalty."""
        direction = None
        if self.dreg:
            direction = torch.randint(2, x.shape, generator=generator, dtype=x.dtype).to(x.device) * 2 - 1
        scores, squares = self._dual_stream(x, direction)
        return self.link(scores), squares * (self.dreg / (len(x) * self.size))

    @torch.no_grad()
    def merge_into(self, network: BoundedChainzRule) -> None:
        """Makes `network`, which is M times as wide as a member, give the mean of the members' scores."""
        layer: Any
        for depth, (layer, stacked) in enumerate(zip(network.layers, self.layers, strict=True)):
            layer.weight.copy_(torch.block_diag(*stacked.weight) if depth else stacked.weight.flatten(0, 1))
            layer.bias.copy_(stacked.bias)
            layer.coefficients.copy_(stacked.coefficients)
        linear_head(network).weight.copy_(self.head.weight.transpose(0, 1).flatten(1) / self.size)
        linear_head(network).bias.copy_(self.head.bias.view(self.size, -1).mean(0))
        if isinstance(network.head, OrdinalHead):
            network.head.gaps.copy_(self.link.gaps)

    def _dual_stream(self, x: Tensor, tangent: Tensor | None) -> tuple[Tensor, Tensor | float]:
        squares: Any = 0.0
        powers = torch.arange(1, 4, device=x.device)
        for depth, layer in enumerate(self.layers):
            z = layer.multiply(x, shared=not depth) + layer.bias
            x = poly(z, layer.coefficients)
            if tangent is not None:
                slopes = poly(z, F.pad(layer.coefficients[:, 1:] * powers, (0, 1)))
                tangent = slopes * layer.multiply(tangent, shared=not depth)
                squares = squares + tangent.square().sum()
        return (self.head.multiply(x) + self.head.bias).unflatten(1, (self.size, -1)), squares


def ensemble_loss(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Adapts `loss` to an `Ensemble`. Weights (B, M) score each member, and any others the merged network."""

    def adapted(output: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        if weights is None or weights.ndim == 1:
            return loss(output[:, -1], targets, weights)
        size = weights.shape[1]
        return loss(output[:, :size].flatten(0, 1), targets.repeat_interleave(size, 0), weights.flatten())

    return adapted
