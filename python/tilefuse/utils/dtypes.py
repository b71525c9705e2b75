"""The dtypes in which an op takes and returns its tensors."""

from typing import Any

import torch
from torch import Tensor


def matmul_operands(**operands: Tensor | None) -> list[Any]:
    """Casts the operands as autocast would for `matmul`, and checks that they have one dtype."""
    tensors: list[Any] = list(operands.values())
    first = tensors[0]
    device_type = "cpu" if first.is_cpu else first.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        tensors = [x if x is None or x.dtype == torch.float64 else x.to(dtype) for x in tensors]
    dtype = tensors[0].dtype
    for index, x in enumerate(tensors):
        if x is not None and x.dtype != dtype:
            names = list(operands)
            raise TypeError(f"{names[index]} is {x.dtype}, but {names[0]} is {dtype}")
    return tensors


def promoted(first: Tensor, *others: Tensor | None) -> torch.dtype:
    """The dtype of these tensors' sum."""
    dtype = first.dtype
    for other in others:
        if other is not None and other.dtype != dtype:
            dtype = torch.promote_types(dtype, other.dtype)
    return dtype


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, skipped where it would change nothing, as it takes a microsecond."""
    return x if x.dtype == dtype else x.to(dtype)


def empty_float32(like: Tensor, *shape: int) -> Tensor:
    """An uninitialised float32 tensor on the device of `like`."""
    return torch.empty(size=shape, dtype=torch.float32, device=like.device)  # quicker than new_empty
