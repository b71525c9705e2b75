"""A convolutional decoder that upsamples a feature map to dense predictions."""

from typing import Any

import torch
from torch import nn


@torch.no_grad()
def feature_map_size(encoder: Any) -> int:
    """The side of the encoder's last feature map at its input size. Raises ValueError if not a convnet."""
    training = encoder.training
    image = next(encoder.parameters()).new_zeros(1, *encoder.pretrained_cfg["input_size"])
    shape = getattr(encoder.eval(), "forward_features", encoder)(image).shape
    encoder.train(training)
    if len(shape) != 4 or shape[1] != encoder.num_features:
        raise ValueError("the encoder must be a convnet, such as resnet18")
    return shape[-1]


def decoder(inputs: int, side: int, width: int, outputs: int, size: int) -> nn.Sequential:
    """(B, inputs, side, side) -> (B, outputs, size, size), with a convolution after each 2× upsampling."""
    layers = nn.Sequential(*_convolution(inputs, width, 1))
    while True:
        side = min(2 * side, size)
        layers.extend([nn.Upsample(side), *_convolution(width, width, 3)])
        if side == size:
            return layers.append(nn.Conv2d(width, outputs, 1)).to(memory_format=torch.channels_last)


def _convolution(inputs: int, outputs: int, size: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
