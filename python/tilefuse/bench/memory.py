"""A step's peak memory, beyond what was allocated before it."""

from collections.abc import Callable
from pathlib import Path

import torch

from tilefuse.bench.allocator import pages_returned


def peak_bytes(step: Callable[[], object], device: torch.device) -> int | None:
    """The step's peak, its outputs and gradients included, or None where it cannot be measured."""
    if device.type == "cpu":
        return _resident_peak(step) if resident_peak_works() else None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    step()
    return torch.cuda.max_memory_allocated(device) - before


def _resident_peak(step: Callable[[], object]) -> int:
    """From the operating system, because torch's own counters miss what a C++ kernel takes from malloc."""
    from tilefuse.backends.native import runtime

    runtime.release_pages()
    with pages_returned():
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _high_water_mark()
        results = step()  # held, so that the mark is read with them resident
        peak = _high_water_mark()
    del results
    return max(peak - before, 0)


def _high_water_mark() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def resident_peak_works() -> bool:
    """It needs Linux and glibc, and an allocator that does not hide a temporary by keeping its pages.

    glibc starts to do so once an allocation has failed, so the answer cannot be cached.
    """
    size = 16 * 2**20

    def fill_temporary() -> None:
        torch.ones(size, dtype=torch.uint8)

    try:
        return all(_resident_peak(fill_temporary) > size / 2 for _ in range(2))
    except (ImportError, OSError, AttributeError, TypeError, IndexError):
        return False
