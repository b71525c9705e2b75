"""The largest batch that trains within a fixed memory, from the measured peaks of whole runs."""

import dataclasses
import itertools
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tilefuse.bench.allocator import pages_returned
from tilefuse.bench.memory import resident_peak_works
from tilefuse.bench.train.loops import train
from tilefuse.bench.train.trial import Trial, TrialError, run_in_process

MULTIPLE = 8  # of the batch sizes that are tried
TOLERANCE = 0.05  # the search ends when a batch that is this much larger does not fit
_MAX_GROWTH = 4
_OVERSHOOT = 1.25  # a run is stopped at this multiple of the budget
_OVER_THE_LIMIT = 99  # the exit status of such a run on a CPU


def why_not_searchable(device: torch.device, budget: int) -> str | None:
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0]
    elif resident_peak_works():
        free = _kibibyte_field("/proc/meminfo", "MemAvailable")
    else:
        return "peak memory on a CPU needs Linux and glibc"
    return None if free >= 2 * budget else "less than twice that memory is free"


def largest_batch(trial: Trial, budget: int, limit: int) -> dict[str, Any]:
    """Tries batches of up to `limit` images, each in its own process and with no workers."""

    def peak(batch_size: int) -> int | None:
        probe = dataclasses.replace(trial, case=trial.case.with_batch_size(batch_size), workers=0)
        try:
            return run_in_process(measure_peak, probe, int(_OVERSHOOT * budget))
        except TrialError as error:
            if error.status != _OVER_THE_LIMIT:
                raise
            return None

    peaks = search(peak, budget, limit)
    best = max((size for size, x in peaks.items() if x is not None and x <= budget), default=None)
    return {
        "batch_size": best,
        "peak_bytes": None if best is None else peaks[best],
        "too_large": min((size for size in peaks if size > (best or 0)), default=None),
        "peaks": sorted(peaks.items()),
    }


def search(peak: Callable[[int], int | None], budget: int, limit: int) -> dict[int, int | None]:
    """Returns the peak of each batch size that it tried, or None where the run was stopped.

    The line through the two largest batches that fit chooses the next one, which saves most of a bisection.
    """
    peaks: dict[int, int | None] = {}
    fitting: list[tuple[int, int]] = []
    size, too_large = MULTIPLE, None
    while True:
        peaks[size] = used = peak(size)
        if used is not None and used <= budget:
            fitting.append((size, used))
        else:
            too_large = size
        if not fitting:
            return peaks
        largest, used = fitting[-1]
        least = largest + max(int(TOLERANCE * largest) // MULTIPLE, 1) * MULTIPLE
        if largest >= limit or (too_large is not None and too_large <= least):
            return peaks
        guess = _MAX_GROWTH * largest
        if len(fitting) > 1 and used > fitting[-2][1]:
            per_image = (used - fitting[-2][1]) / (largest - fitting[-2][0])
            guess = min(guess, largest + int((budget - used) / per_image))
        if too_large is not None and guess >= too_large:
            guess = (largest + too_large) // 2
        size = min(max(guess // MULTIPLE * MULTIPLE, least), limit)


def measure_peak(trial: Trial, limit: int) -> int | None:
    """The peak bytes of a run of two steps, as the second has the optimizer's state. It stops at `limit`.

    On a GPU these are PyTorch's allocations. On a CPU they are the growth of the process after its imports.
    """
    device = trial.device
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(limit / total)
        steps = itertools.count(1)

        def forget_first_step(_: Any) -> bool:  # in which cuDNN tries workspaces as large as it can get
            if next(steps) == 1:
                torch.cuda.reset_peak_memory_stats(device)
            return True

        try:
            train(trial, forget_first_step, steps=2)
        except (torch.OutOfMemoryError, ValueError) as error:  # the Trainer explains one as the other
            if not any(isinstance(x, torch.OutOfMemoryError) for x in (error, error.__cause__)):
                raise
            return None
        return torch.cuda.max_memory_allocated(device)

    def growth() -> int:
        return _kibibyte_field("/proc/self/status", "VmHWM") - before

    def stop_at_limit() -> None:
        while growth() <= limit:
            time.sleep(0.01)
        os._exit(_OVER_THE_LIMIT)

    with pages_returned():
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _kibibyte_field("/proc/self/status", "VmHWM")
        threading.Thread(target=stop_at_limit, daemon=True).start()
        train(trial, lambda _: True, steps=2)
        return growth()


def _kibibyte_field(path: str, name: str) -> int:
    """In bytes."""
    return 1024 * int(Path(path).read_text().partition(f"{name}:")[2].split()[0])
