"""Replacing a module's buffers."""

import torch
from torch import Tensor


def lasting(value: Tensor) -> Tensor:
    """`value` as a tensor that training can still use, even if it was made under torch.inference_mode."""
    if torch.compiler.is_compiling() or not value.is_inference():
        return value
    with torch.inference_mode(False):
        return value.clone()
