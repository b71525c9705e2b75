"""What a file in cases/ lists in its CASES."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import torch

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ARCHITECTURES = ("sm_80", "sm_89", "sm_90")
H100_BFLOAT16 = (torch.bfloat16,), ("sm_90",)  # as the benchmark runs


@dataclass(frozen=True)
class Case:
    """`step(dtype)` calls launchers on meta tensors. What they launch is compiled for each architecture."""

    name: str
    step: Callable[[torch.dtype], object]
    dtypes: tuple[torch.dtype, ...] = DTYPES
    architectures: tuple[str, ...] = ARCHITECTURES
    may_spill: bool = False  # never at a benchmark's shape
    tf32: bool = False  # as after torch.set_float32_matmul_precision("high")
    # A compilation takes a second. With names here, only these kernels are compiled, each as in its launch
    # with the most tensors, which has the most code.
    kernels: tuple[str, ...] = ()
    lowered: bool = True  # else only the kernels' Python is translated, in a tenth of the time


def ones(step, name="ones"):
    """For sizes of 1. A GPU makes each a constant, which has no methods; the interpreter does not."""
    return Case(name, step, *H100_BFLOAT16, lowered=False)


@contextlib.contextmanager
def float32_precision(name):
    matmul = torch.backends.cuda.matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, name
    try:
        yield
    finally:
        matmul.fp32_precision = previous


def empty(*shape, dtype=torch.float32):
    """A tensor with no memory, aligned as the CUDA allocator's are."""
    return torch.empty(shape, dtype=dtype, device="meta")
