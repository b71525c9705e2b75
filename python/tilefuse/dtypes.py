"""The dtypes in which an op takes and returns its tensors."""

from typing import Any

import torch
from torch import Tensor


def matmul_operands(**operands: Tensor | None) -> list[Any]:
    """The operands as a matrix product takes them: in autocast's dtype if it is on, and all in one dtype."""
    tensors = list(operands.values())
    first = tensors[0]
    assert first is not None
    device_type = first.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        tensors = [x if x is None or x.dtype == torch.float64 else x.to(dtype) for x in tensors]
    dtypes = [(name, x.dtype) for name, x in zip(operands, tensors, strict=True) if x is not None]
    for name, dtype in dtypes:
        if dtype != dtypes[0][1]:
            raise TypeError(f"{name} is {dtype}, but {dtypes[0][0]} is {dtypes[0][1]}")
    return tensors


def promoted(first: Tensor, *others: Tensor | None) -> torch.dtype:
    """The dtype of these tensors' sum."""
    dtype = first.dtype
    for other in others:
        if other is not None and other.dtype != dtype:
            dtype = torch.promote_types(dtype, other.dtype)
    return dtype
