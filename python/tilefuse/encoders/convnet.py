"""A plain convnet, for images too small for a ResNet."""

from collections.abc import Sequence

import torch
from torch import nn


def convnet(channels: int, widths: Sequence[int], strides: Sequence[int]) -> nn.Sequential:
    """A stack of 3×3 convolution, BatchNorm and ReLU layers, with no pooling.

    Args:
        channels: The number of input channels.
        widths: Each layer's output channels.
        strides: Each layer's stride.

    Returns:
        A module that maps images (B, channels, H, W) to feature maps (B, widths[-1], h, w).

    Example:
        >>> import torch
        >>> from tilefuse.encoders import convnet
        >>> convnet(1, [8, 16], [1, 2])(torch.rand(4, 1, 8, 8)).shape
        torch.Size([4, 16, 4, 4])
    """
    layers = nn.Sequential()
    for width, stride in zip(widths, strides, strict=True):
        layers.append(nn.Conv2d(channels, width, 3, stride, padding=1, bias=False))
        layers.append(nn.BatchNorm2d(width))
        layers.append(nn.ReLU(inplace=True))
        channels = width
    return layers.to(memory_format=torch.channels_last)
