"""Sets up the extension module on first use (threads, instruction set), and allocates its outputs."""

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
from tilefuse.utils import private_apis

_LEVELS = ("baseline", "avx2", "avx512")
_CPU = torch.device("cpu")
_MIN_HUGE_PAGE_BYTES = 4 << 20  # bytes
_MIN_CACHED_BYTES = 16 << 20  # below this, glibc mostly reuses pages itself

all_plain = _C.all_plain


def empty(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """`torch.empty` for an output. Large ones use huge pages or cached pages: see csrc/runtime/pages.h."""
    size = math.prod(shape) * dtype.itemsize
    if size < _MIN_HUGE_PAGE_BYTES:
        return torch.empty(size=shape, dtype=dtype, device=_CPU)
    # In deterministic mode torch.empty fills its result, which shows any element that a kernel leaves out.
    if size >= _MIN_CACHED_BYTES and not torch.are_deterministic_algorithms_enabled():
        storage = torch.frombuffer(_C.Buffer(size), dtype=dtype).untyped_storage()
        strides = torch.empty(shape, device="meta").stride()
        # With set_, so that the result is not a view.
        return torch.empty(0, dtype=dtype, device=_CPU).set_(storage, 0, shape, strides)
    tensor = torch.empty(size=shape, dtype=dtype, device=_CPU)
    _C.advise_huge_pages(tensor.data_ptr(), size)
    return tensor


def release_pages() -> None:
    """Returns the cached pages to the operating system."""
    _C.keep_pages(_C.keep_pages(0))


def gradient(source: Tensor | None, needed: bool, dtype: torch.dtype | None = None) -> Tensor | None:
    """An empty tensor for the gradient of `source`, or None if it is not needed."""
    return empty(source.shape, dtype or source.dtype) if needed and source is not None else None


def scalar(value: float) -> Tensor:
    """A float32 scalar. A value beyond float32's range goes through float64, and becomes infinite."""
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
    """The peak float32 FLOP/s of torch's threads on multiply-adds alone: the best of 10 runs."""

    def rate() -> float:
        start = time.perf_counter()
        return _C.multiply_add_loop(5_000_000) / (time.perf_counter() - start)

    return max(rate() for _ in range(10))


def _use_torch_threads() -> None:
    # Two functions of torch's stable C interface, found at run time so that one build serves every release.
    torch_library = ctypes.CDLL(private_apis.torch_library_path())
    functions = torch_library.torch_parallel_for, torch_library.torch_get_num_threads
    _C.borrow_threads(*(ctypes.cast(function, ctypes.c_void_p).value for function in functions))


def _kept_bytes() -> int:
    mebibytes = os.environ.get("TILEFUSE_KEEP_MIB") or "256"
    if not mebibytes.isdecimal():
        raise ValueError(f"TILEFUSE_KEEP_MIB must be a whole number; got {mebibytes!r}")
    return min(int(mebibytes) << 20, sys.maxsize)


_use_torch_threads()
_C.keep_pages(_kept_bytes())
_C.set_level(_LEVELS.index(instruction_sets()[0]))
