"""Settings of glibc's malloc for fair timing and for measuring memory.

tilefuse reuses the pages of its large outputs. `pages_kept` gives PyTorch's CPU tensors the same advantage.
"""

import contextlib
import ctypes
import functools
import mmap
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from tilefuse.opinfo.core import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_NEVER = -1
_SMALL_BLOCK = 128 * 1024  # glibc's initial mmap threshold
_HUGE_PAGES_BYTES = 8192 * MIB  # of address space; only what a step touches becomes resident

DEFAULT, KEPT, KEPT_HUGE = "PyTorch's default allocator", "peers keep their pages", "peers keep huge pages"


@contextlib.contextmanager
def pages_kept(*, huge: bool = True) -> Iterator[str]:
    """Keeps the pages of freed tensors in the process, so that no step pays for page faults.

    This is `MALLOC_MMAP_MAX_=0` with no limit to `MALLOC_TRIM_THRESHOLD_`, only inside the block. It yields
    what took effect: KEPT_HUGE, KEPT, or DEFAULT where tensors do not come from glibc's heap.
    """
    if (libc := _glibc()) is None:
        yield DEFAULT
        return
    libc.malloc_trim(0)  # resident small pages would not become huge
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, _NEVER)
    mode, advised = huge_page_mode(), False
    try:
        # The probe is freed at once, and the heap must still hold its address.
        if torch.empty(64 * MIB, dtype=torch.uint8, device="cpu").data_ptr() not in _heap():
            yield DEFAULT
        else:
            advised = huge and mode == "madvise" and _advise_huge_pages(libc)
            yield KEPT_HUGE if advised or mode == "always" else KEPT
    finally:
        if advised:
            libc.madvise(_heap().start, len(_heap()), mmap.MADV_NOHUGEPAGE)
        _restore(libc)


@contextlib.contextmanager
def pages_returned() -> Iterator[None]:
    """Each large block is mapped when allocated and unmapped when freed, so resident memory is live memory.

    The heap's free blocks are held meanwhile: a tensor placed in one would stay resident when freed.
    """
    if (libc := _glibc()) is None:
        raise OSError("this needs glibc")
    _restore(libc)
    libc.mallopt(_M_MMAP_THRESHOLD, _SMALL_BLOCK)
    heap, taken, size = _heap(), [], 64 * MIB
    try:
        while size >= _SMALL_BLOCK:
            taken.append(libc.malloc(size))
            if (taken[-1] or 0) not in heap:  # no free block of this size is left
                size //= 2
        yield
    finally:
        for block in taken:
            libc.free(block)
        _restore(libc)


def huge_page_mode() -> str | None:
    """Linux's setting for transparent huge pages: "always", "madvise" or "never"."""
    try:
        match = re.search(r"\[(\w+)\]", Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text())
    except OSError:
        return None
    return match[1] if match else None


def _advise_huge_pages(libc: ctypes.CDLL) -> bool:
    """Grows the heap first, since madvise does not apply to pages that the heap gains later."""
    try:  # a failed malloc would move this thread off the main heap for good, so mmap tries first
        mmap.mmap(-1, _HUGE_PAGES_BYTES, flags=mmap.MAP_PRIVATE).close()
    except OSError:
        return False
    libc.free(libc.malloc(_HUGE_PAGES_BYTES))
    heap = _heap()
    return libc.madvise(heap.start, len(heap), mmap.MADV_HUGEPAGE) == 0


def _restore(libc: ctypes.CDLL) -> None:
    """The earlier limits cannot be read. These are the values that glibc adapts to with large tensors."""
    libc.mallopt(_M_MMAP_MAX, 65536)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 * MIB)
    libc.mallopt(_M_TRIM_THRESHOLD, 64 * MIB)
    libc.malloc_trim(0)


def _heap() -> range:
    """The addresses of the main heap, which Linux may list in several pieces."""
    try:
        pieces = re.findall(rb"^(\w+)-(\w+) .* \[heap\]$", Path("/proc/self/maps").read_bytes(), re.MULTILINE)
    except OSError:
        return range(0)
    return range(int(pieces[0][0], 16), int(pieces[-1][1], 16)) if pieces else range(0)


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.malloc.argtypes, libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    libc.free.argtypes, libc.free.restype = [ctypes.c_void_p], None
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc
