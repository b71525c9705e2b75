"""Workarounds for two PyTorch kernels that are slow in bfloat16 on the CPU. No weight is changed."""

from typing import Any

import torch
from timm.layers import Attention, use_fused_attn
from torch import Tensor, nn


def avoid_slow_kernels(network: nn.Module) -> None:
    """Hooks the attention and GroupNorm layers. The hooks have an effect only under CPU autocast."""
    for module in network.modules():
        if isinstance(module, Attention):
            module.register_forward_pre_hook(_choose_attention)
        elif isinstance(module, nn.GroupNorm):
            module.register_forward_pre_hook(_widen)


def _under_cpu_autocast(x: Tensor) -> bool:
    return x.is_cpu and torch.is_autocast_enabled("cpu")


def _choose_attention(layer: Any, inputs: tuple[Tensor, ...]) -> None:
    """Forward plus backward, unfused attention is 2 to 9 times as fast as the fused kernel."""
    layer.fused_attn = use_fused_attn() and not (_under_cpu_autocast(inputs[0]) and layer.training)


def _widen(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
    """In channels-last layout, float32 GroupNorm is 3 times as fast. CUDA autocast makes the same cast."""
    return inputs[0].float() if _under_cpu_autocast(inputs[0]) else None
