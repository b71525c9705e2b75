"""The ReLU baseline network, with the regularisers that DREG is compared against."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Perceptron(nn.Module):
    """An MLP with the training interface of `BoundedChainzRule`.

    Spectral normalisation skips the head, which has to set the scale of the logits.
    """

    def __init__(
        self,
        inputs: int,
        widths: Sequence[int],
        head: nn.Module,
        *,
        dreg: float,
        dropout: float,
        spectral_norm: bool,
        gradient_penalty: float,
    ) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(
            nn.Linear(before, after, device="meta") for before, after in itertools.pairwise([inputs, *widths])
        )
        self.head, self.dreg, self.dropout = head, dreg, dropout
        self.spectral_norm, self.gradient_penalty = spectral_norm, gradient_penalty
        self._directions: dict[nn.Module, Tensor] = {}  # each layer's power-iteration vector

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.hidden(x))

    def hidden(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = F.linear(x, self._weight(layer, training=False), layer.bias).relu()
        return x

    def forward_with_penalty(self, x: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor | float]:
        dreg, dropout = self.dreg, self.dropout
        weights, slopes = [self._weight(layer, training=True) for layer in self.layers], []
        for layer, weight in zip(self.layers, weights, strict=True):
            x = F.linear(x, weight, layer.bias).relu()
            if dropout:
                x = x * (torch.rand(x.shape, generator=generator) >= dropout).to(x) / (1 - dropout)
            if dreg:
                slopes.append((x > 0).to(x) / (1 - dropout))
        return self.head(x), dreg * _squared_jacobians(weights, slopes).mean() if dreg else 0.0

    def calibrate_bounds(self, parts: list[Tensor]) -> None:
        """ReLUs need no bounds."""

    def _weight(self, layer: nn.Linear, training: bool) -> Tensor:
        if not self.spectral_norm:
            return layer.weight
        weight = layer.weight
        if not training:  # the exact norm, since the power iteration does not track the EMA weights
            return weight / torch.linalg.matrix_norm(weight.detach(), 2)
        with torch.no_grad():
            left = self._directions.get(layer, weight.new_ones(len(weight)))
            right = F.normalize(left @ weight, dim=0)
            left = self._directions[layer] = F.normalize(weight @ right, dim=0)
        return weight / (left @ weight @ right)


def _squared_jacobians(weights: list[Tensor], slopes: list[Tensor]) -> Tensor:
    """Returns (B,): the sum over layers of ||d h_l / d x||_F².

    As in `dual_stream`, a QR factorisation reduces the input dimension to the first layer's width.
    """
    first = weights[0]
    if first.shape[1] > len(first):
        first = first @ torch.linalg.qr(first.detach().T).Q
    total = slopes[0].square() @ first.square().sum(1)
    jacobian = slopes[0][:, None] * first.T  # transposed: (B, inputs, width)
    for weight, slope in zip(weights[1:], slopes[1:], strict=True):
        jacobian = slope[:, None] * F.linear(jacobian, weight)
        total = total + jacobian.square().sum((1, 2))
    return total
