"""Replacing a module's buffers."""

import torch
from torch import Tensor


def as_normal_tensor(value: Tensor) -> Tensor:
    """Clones an inference tensor, so that training can use a buffer made under torch.inference_mode."""
    if torch.compiler.is_compiling() or not value.is_inference():
        return value
    with torch.inference_mode(False):
        return value.clone()
