"""Launches of Triton kernels, to be compiled ahead of time with no GPU."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ARCHITECTURES = ("sm_80", "sm_89", "sm_90")
# (dtypes, architectures), to unpack into a CompileCase. The GPU benchmark runs in the first.
H100_BFLOAT16 = (torch.bfloat16,), ("sm_90",)
H100_FLOAT32 = (torch.float32,), ("sm_90",)


@dataclass(frozen=True)
class CompileCase:
    """`launch(dtype)` calls an op's Triton launchers on meta tensors. Their kernels are then compiled.

    Attributes:
        may_spill: allows register spills. Never set it at a benchmark's shape.
        tf32: launches as after `torch.set_float32_matmul_precision("high")`.
        kernels: compiles only these kernels, as each takes a second. Of a kernel's several launches, it
            picks the one with the most tensors, which has the most code.
        frontend_only: stops at Triton's IR, in a tenth of the time.
    """

    name: str
    launch: Callable[[torch.dtype], object]
    dtypes: tuple[torch.dtype, ...] = DTYPES
    architectures: tuple[str, ...] = ARCHITECTURES
    may_spill: bool = False
    tf32: bool = False
    kernels: tuple[str, ...] = ()
    frontend_only: bool = False


def size_one_case(launch: Callable[[torch.dtype], object], name: str = "size_one") -> CompileCase:
    """Triton's compiler turns an argument of 1 into a constant with no methods. Its interpreter does not."""
    return CompileCase(name, launch, *H100_BFLOAT16, frontend_only=True)


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """A meta tensor. Triton sees it as aligned, like a tensor from the CUDA allocator."""
    return torch.empty(shape, dtype=dtype, device="meta")
