"""The estimators' network. Training calls `forward_with_penalty`, and prediction calls `forward`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse import reference
from tilefuse.chainzrule.ordinal import OrdinalHead
from tilefuse.nn import ChainzRule, PolyLayer

PREDICT_BATCH_SIZE = 4096
_MAX_BOUND = 1e4  # its cube, summed over any layer's width, stays far below the float32 maximum


class BoundedChainzRule(ChainzRule):
    """A `ChainzRule` whose `forward` clamps each pre-activation to `bounds`, so that no depth overflows."""

    gradient_penalty = 0.0

    def __init__(self, inputs: int, widths: Sequence[int], head: nn.Module, dreg: float) -> None:
        super().__init__(inputs, widths, device="meta")
        self.head, self.dreg = head, dreg
        for layer, width in zip(self.layers, widths, strict=True):
            layer.register_buffer("bounds", torch.empty(2, width, device="meta"))

    def forward_with_penalty(self, x: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor | float]:
        """Returns the output and the weighted DREG penalty. Nothing is clamped."""
        if self.dreg == 0:
            return super().forward(x), 0.0  # type: ignore[return-value]
        output, norms = self.with_norms(x)
        return output, norms.sum() * (self.dreg / len(x))

    def forward(self, x: Tensor, return_penalty: bool = False) -> Any:
        if return_penalty:
            return super().forward(x, return_penalty)
        return self.head(self._clamped_forward(x, straight_through=True)[0])

    def hidden(self, x: Tensor) -> Tensor:
        """The last layer's activations. Unlike `forward`'s, their gradient is zero through a clamp."""
        return self._clamped_forward(x)[0]

    @torch.no_grad()
    def calibrate_bounds(self, splits: list[Tensor]) -> None:
        """Sets each neuron's bounds to its range on `splits`, widened by half that range on each side."""
        chunks = (x.double() for rows in splits for x in rows.split(PREDICT_BATCH_SIZE))
        chunk_ranges = [[torch.stack(z.aminmax(dim=0)) for z in self._clamped_forward(x)[1]] for x in chunks]
        layer: Any
        for layer, ranges in zip(self.layers, zip(*chunk_ranges, strict=True), strict=True):
            low, high = torch.cat(ranges).aminmax(dim=0)
            margin = (high - low) / 2
            layer.bounds.copy_(torch.stack([low - margin, high + margin]).clamp(-_MAX_BOUND, _MAX_BOUND))

    def _clamped_forward(self, x: Tensor, straight_through: bool = False) -> tuple[Tensor, list[Tensor]]:
        preactivations = []
        layer: Any
        for layer in self.layers:
            z = F.linear(x, layer.weight, layer.bias)
            clamped = (z.detach() if straight_through else z).clamp(*layer.bounds)
            # Straight-through clamp: a zero gradient would hide the most extreme rows from the tail ratio.
            if straight_through and z.requires_grad:
                clamped = clamped + (z - z.detach())
            preactivations.append(clamped)
            x = reference.poly(clamped, layer.coefficients)
        return x, preactivations


def linear_head(network: Any) -> nn.Linear:
    return network.head.score if isinstance(network.head, OrdinalHead) else network.head


@torch.no_grad()
def init_weights(network: nn.Module, generator: torch.Generator) -> None:
    """Moves `network` from the meta device to the CPU, with the layers' default init from `generator`."""
    network.to_empty(device="cpu").float()
    layer: Any
    for layer in network.modules():
        if isinstance(layer, nn.Linear | PolyLayer):
            bound = 1 / math.sqrt(layer.in_features)
            for parameter in (layer.weight, layer.bias):
                parameter.uniform_(-bound, bound, generator=generator)  # type: ignore[union-attr]
        if isinstance(layer, PolyLayer):
            layer.coefficients.normal_(0, layer.noise, generator=generator)[:, 1] += 1
            layer.get_buffer("bounds").copy_(torch.tensor([[-_MAX_BOUND], [_MAX_BOUND]]))
        if isinstance(layer, OrdinalHead):
            layer.reset_parameters()


@torch.no_grad()
def batched_forward(network: nn.Module, rows: Tensor) -> Tensor:
    dtype = next(network.parameters()).dtype
    return torch.cat([network(x.to(dtype)) for x in rows.split(PREDICT_BATCH_SIZE)])
