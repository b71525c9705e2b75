"""The extension module, set up on first use: its threads, its instruction set, and how tensors reach it."""

import contextlib
import ctypes
import os
import platform
import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tilefuse import _C

Array = tuple[int, int, Sequence[int], Sequence[int]] | None

# In the order of DType in csrc/array.h.
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool)
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
_LEVELS = ("baseline", "avx2", "avx512")
_HUGE_PAGES_FROM = 4 << 20  # bytes


def array(tensor: Tensor | None) -> Array:
    """What a kernel takes in place of `tensor`. The caller keeps the tensor alive."""
    if tensor is None:
        return None
    return tensor.data_ptr(), _DTYPE_CODES[tensor.dtype], tensor.shape, tensor.stride()


def flat(tensor: Tensor) -> Array:
    """The memory of a tensor with no gaps, as one row."""
    return tensor.data_ptr(), _DTYPE_CODES[tensor.dtype], (tensor.numel(),), (1,)


def empty(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """An output. A large one gets huge pages, since faulting in small ones costs more than filling them."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if tensor.nbytes >= _HUGE_PAGES_FROM:
        _C.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def gradient(source: Tensor | None, needed: bool, dtype: torch.dtype | None = None) -> Tensor | None:
    """An output for the gradient of `source`, if it is needed."""
    return empty(source.shape, dtype or source.dtype) if needed and source is not None else None


def scalar(value: float) -> Tensor:
    """A float32 result. Through float64, so that one beyond float32's range becomes infinite."""
    if abs(value) < 1e38:
        return torch.scalar_tensor(value, dtype=torch.float32, device="cpu")
    return torch.scalar_tensor(value, dtype=torch.float64, device="cpu").float()


def instruction_sets() -> list[str]:
    """The instruction sets that this processor has and TILEFUSE_ISA allows, best first."""
    cap = os.environ.get("TILEFUSE_ISA") or _LEVELS[-1]
    if cap not in _LEVELS:
        raise ValueError(f"TILEFUSE_ISA must be one of {', '.join(reversed(_LEVELS))}; got {cap!r}")
    return list(_LEVELS[min(_LEVELS.index(cap), _C.best_level()) :: -1])


def instruction_set() -> str:
    """The instruction set in use. The baseline is SSE2 on x86-64 and NEON on ARM."""
    return _LEVELS[_C.level()]


@contextlib.contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """Runs the whole process's kernels on another instruction set, to test or time it."""
    if name not in instruction_sets():
        raise ValueError(f"this {platform.machine()} processor runs {instruction_sets()}, not {name!r}")
    previous = _C.level()
    _C.set_level(_LEVELS.index(name))
    try:
        yield
    finally:
        _C.set_level(previous)


def fma_peak() -> float:
    """The float32 operations a second that torch's threads reach on multiply-adds alone: the best of 10."""

    def rate() -> float:
        start = time.perf_counter()
        return _C.multiply_add_loop(5_000_000) / (time.perf_counter() - start)

    return max(rate() for _ in range(10))


def _borrow_torch_threads() -> None:
    # Two functions of torch's stable C interface, found at run time so that one build serves every release.
    torch_library = ctypes.CDLL(torch._C.__file__)
    functions = torch_library.torch_parallel_for, torch_library.torch_get_num_threads
    _C.borrow_threads(*(ctypes.cast(function, ctypes.c_void_p).value for function in functions))


_borrow_torch_threads()
_C.set_level(_LEVELS.index(instruction_sets()[0]))
