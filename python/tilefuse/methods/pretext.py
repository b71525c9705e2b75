"""Base classes and helpers for pretext tasks, whose labels are derived from the image itself."""

from collections.abc import Hashable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.methods.base import Method


class Pretext(Method):
    """`forward` stores its metrics in `figures` as tensors, so that only logging syncs with the device."""

    def __init__(self) -> None:
        super().__init__()
        self.figures: dict[str, Tensor] = {}

    def graph_key(self) -> Hashable | None:
        return ()

    def metrics(self) -> dict[str, float]:
        return {name: value.item() for name, value in self.figures.items()}


class PretextClassifier(Pretext):
    """A pretext task trained with cross-entropy. The last of its views is the labels, (B,) or (B, N)."""

    def logits(self, *inputs: Tensor) -> Tensor:
        """Maps the other views to logits, (B, classes) or (B, N, classes)."""
        raise NotImplementedError

    def forward(self, *views: Tensor) -> Tensor:
        logits, labels = self.logits(*views[:-1]).flatten(0, -2), views[-1].flatten()
        self.figures = {"accuracy": 100 * (logits.argmax(1) == labels).float().mean()}
        return F.cross_entropy(logits, labels)


def hidden_layer(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU())


def encode_tiles(encoder: nn.Module, tiles: Tensor) -> Tensor:
    """Encodes each tile independently: (B, N, C, H, W) -> (B, N, width)."""
    flat = tiles.flatten(0, 1).contiguous(memory_format=torch.channels_last)
    return encoder(flat).unflatten(0, tiles.shape[:2])
