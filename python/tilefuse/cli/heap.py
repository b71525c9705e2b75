"""Tunes glibc's malloc for training. It affects the whole process, so only commands use it."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MIB = 2**20


@contextlib.contextmanager
def freed_memory_kept() -> Iterator[None]:
    """Keeps freed pages in the heap. Otherwise every step's activations cause new page faults."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 1024 * _MIB)
    libc.mallopt(_M_TRIM_THRESHOLD, 2047 * _MIB)
    try:
        yield
    finally:
        # The earlier limits cannot be read. These are where glibc puts them once it has seen large tensors.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * _MIB)
        libc.malloc_trim(0)
