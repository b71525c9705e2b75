"""The extension module, set up on first use: its threads, its instruction set, and its outputs' memory."""

import contextlib
import ctypes
import math
import os
import platform
import sys
import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tilefuse import _C

_LEVELS = ("baseline", "avx2", "avx512")
_CPU = torch.device("cpu")
_HUGE_PAGES_FROM = 4 << 20  # bytes
_KEPT_PAGES_FROM = 16 << 20  # below this, glibc mostly reuses pages itself

all_plain = _C.all_plain


def empty(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """An output. A large one gets huge pages, or kept ones: see csrc/runtime/pages.h."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGES_FROM:
        return torch.empty(size=shape, dtype=dtype, device=_CPU)
    # In deterministic mode torch.empty fills its result, which shows any element that a kernel leaves out.
    if size >= _KEPT_PAGES_FROM and not torch.are_deterministic_algorithms_enabled():
        storage = torch.frombuffer(_C.Buffer(size), dtype=dtype).untyped_storage()
        strides = torch.empty(shape, device="meta").stride()
        # By set_, so that it is no view.
        return torch.empty(0, dtype=dtype, device=_CPU).set_(storage, 0, shape, strides)
    tensor = torch.empty(size=shape, dtype=dtype, device=_CPU)
    _C.advise_huge_pages(tensor.data_ptr(), size)
    return tensor


def release_pages() -> None:
    """Gives the pages that are kept for later outputs back to the system."""
    _C.keep_pages(_C.keep_pages(0))


def gradient(source: Tensor | None, needed: bool, dtype: torch.dtype | None = None) -> Tensor | None:
    """An output for the gradient of `source`, if it is needed."""
    return empty(source.shape, dtype or source.dtype) if needed and source is not None else None


def scalar(value: float) -> Tensor:
    """A float32 result. Through float64, so that one beyond float32's range becomes infinite."""
    if abs(value) < 1e38:
        return torch.scalar_tensor(value, dtype=torch.float32, device=_CPU)
    return torch.scalar_tensor(value, dtype=torch.float64, device=_CPU).float()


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


def _kept_bytes() -> int:
    mebibytes = os.environ.get("TILEFUSE_KEEP_MIB") or "256"
    if not mebibytes.isdecimal():
        raise ValueError(f"TILEFUSE_KEEP_MIB must be a whole number; got {mebibytes!r}")
    return min(int(mebibytes) << 20, sys.maxsize)


_borrow_torch_threads()
_C.keep_pages(_kept_bytes())
_C.set_level(_LEVELS.index(instruction_sets()[0]))
