"""Encoders small enough to train in seconds."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_HEAD_WIDTH = 8


def convnet(channels: int, widths: Sequence[int], strides: Sequence[int]) -> nn.Sequential:
    """A 3×3 convolution, BatchNorm and ReLU for each width: images to feature maps (B, widths[-1], h, w)."""
    layers = nn.Sequential()
    for width, stride in zip(widths, strides, strict=True):
        layers.append(nn.Conv2d(channels, width, 3, stride, padding=1, bias=False))
        layers.append(nn.BatchNorm2d(width))
        layers.append(nn.ReLU(inplace=True))
        channels = width
    return layers.to(memory_format=torch.channels_last)


def transformer(width: int, depth: int) -> nn.Sequential:
    """Pre-norm blocks and a last LayerNorm, on tokens (B, L, width)."""
    if width < 1 or width % _HEAD_WIDTH:
        raise ValueError(f"a transformer's width must be a positive multiple of {_HEAD_WIDTH}; got {width}")
    blocks = [
        nn.TransformerEncoderLayer(
            width, width // _HEAD_WIDTH, 2 * width, dropout=0.0, batch_first=True, norm_first=True
        )
        for _ in range(depth)
    ]
    return nn.Sequential(*blocks, nn.LayerNorm(width))


def position_table(grid: tuple[int, int], width: int) -> nn.Parameter:
    """A learnable vector for each patch, (L, width). It starts near a token's size, so it counts at once."""
    return nn.Parameter(0.5 * torch.randn(grid[0] * grid[1], width))


class VisionTransformer(nn.Module):
    """Images of `grid` (rows, columns) patches to tokens (B, L, width)."""

    def __init__(self, channels: int, grid: tuple[int, int], patch_size: int, width: int, depth: int) -> None:
        super().__init__()
        self.grid, self.patch_size, self.width = grid, patch_size, width
        self.patches = nn.Conv2d(channels, width, patch_size, stride=patch_size)
        self.position = position_table(grid, width)
        self.blocks = transformer(width, depth)

    def forward(self, images: Tensor) -> Tensor:
        return self.blocks(self.patches(images).flatten(2).mT + self.position)
