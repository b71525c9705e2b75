"""A plain convnet, for data too small for a ResNet."""

from collections.abc import Sequence

import torch
from torch import nn


def convnet(channels: int, widths: Sequence[int], strides: Sequence[int]) -> nn.Sequential:
    """A 3×3 convolution, BatchNorm and ReLU for each width: images to feature maps (B, widths[-1], h, w)."""
    layers = nn.Sequential()
    for width, stride in zip(widths, strides, strict=True):
        layers.append(nn.Conv2d(channels, width, 3, stride, padding=1, bias=False))
        layers.append(nn.BatchNorm2d(width))
        layers.append(nn.ReLU(inplace=True))
        channels = width
    return layers.to(memory_format=torch.channels_last)
