"""Workarounds for two bugs in PyTorch's convolutions on CPUs (seen in 2.14)."""

import torch.nn.functional as F
from torch import Tensor, nn


def widen_lone_pixels(module: nn.Module) -> None:
    """Zero-pads an input of height or width 1 to 2, as the layer's padding would. No output changes.

    In bfloat16, with a stride and padding, a 1×1 input leaves part of the weight's gradient unwritten. A
    ResNet's last stage meets such inputs in views of 16 pixels, as DINO's local ones can be.
    """
    for layer in module.modules():
        if (
            isinstance(layer, nn.Conv2d)
            and (layer.padding_mode, layer.dilation) == ("zeros", (1, 1))
            and min(layer.stride) > 1
            and min(layer.kernel_size) > 1
            and layer.padding == tuple((size - 1) / 2 for size in layer.kernel_size)
        ):
            layer.register_forward_pre_hook(_widen)


def _widen(_: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
    height, width = inputs[0].shape[-2:]
    return F.pad(inputs[0], (0, int(width == 1), 0, int(height == 1))) if 1 in (height, width) else None


def keep_thin_inputs_channels_first(module: nn.Module) -> None:
    """Channels last, a strided 1×1 convolution of few channels overruns its buffer, as in RepVGG's stem."""
    for layer in module.modules():
        if (
            isinstance(layer, nn.Conv2d)
            and layer.kernel_size == (1, 1)
            and max(layer.stride) > 1
            and layer.in_channels < 8
            and layer.weight.is_cpu
        ):
            layer.weight.data = layer.weight.data.flatten().view(
                layer.weight.shape
            )  # only the strides change
            layer.register_forward_pre_hook(_channels_first)


def _channels_first(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].contiguous()
