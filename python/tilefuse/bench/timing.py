"""Times steps in interleaved rounds, so that a machine whose speed drifts treats them all alike."""

import itertools
import mmap
import time
import timeit
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

_MIN_ROUNDS = 7
_MIN_LONG_ROUNDS = 3
_LONG_ROUND_SECONDS = 5.0
_SAMPLES = 40  # per step within its time budget, if the step is short enough
_SLOW_SECONDS = 8.0  # a step this long is timed once
_MAX_RETRIES = 3
_GROWTH_BYTES = 2**21


def clock(step: Callable[[], object], repeats: int, device: torch.device) -> float:
    """The mean seconds of `repeats` steps in a row. On a GPU that includes any wait for their launches."""
    timer = timeit.Timer(step)
    if device.type == "cpu":
        return timer.timeit(repeats) / repeats
    stream = torch.cuda.current_stream(device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize(device)
    start.record(stream)
    timer.timeit(repeats)
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def time_steps(
    steps: Mapping[str, Callable[[], object]], device: torch.device, seconds: float
) -> dict[str, list[float]]:
    """Each step's time in every round. The steps have run before, and get about `seconds` each."""
    settle_allocator()
    samples: dict[str, list[float]] = {name: [] for name in steps}
    repeats, round_seconds = {}, 0.0
    for name, step in steps.items():  # the warm-up, which also finds how many steps fill a sample
        count = 1
        while (each := clock(step, count, device)) * count < seconds / _SAMPLES:
            count *= 2
        if each > _SLOW_SECONDS:
            samples[name].append(each)
        else:
            repeats[name] = count
            round_seconds += each * count

    names = list(repeats)
    min_rounds = _MIN_LONG_ROUNDS if round_seconds > _LONG_ROUND_SECONDS else _MIN_ROUNDS
    deadline = time.perf_counter() + seconds * len(names)
    for done in itertools.count():
        if done >= min_rounds and time.perf_counter() >= deadline:
            break
        # Alternate the order, so that no step always runs on the caches that the same step left.
        for name in names[:: -1 if done % 2 else 1]:
            samples[name].append(_steady_clock(steps[name], repeats[name], device))
    return samples


def _steady_clock(step: Callable[[], object], repeats: int, device: torch.device) -> float:
    """Repeats a sample if the process's resident memory grew during it.

    A heap that keeps its pages grows for a few rounds as it fragments. A long run pays for that only once.
    """
    for _ in range(1 + _MAX_RETRIES):
        before = _resident_bytes()
        seconds = clock(step, repeats, device)
        if _resident_bytes() - before < _GROWTH_BYTES:
            break
    return seconds


def _resident_bytes() -> int:
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


def settle_allocator() -> None:
    """glibc keeps freed pages only once it has seen a large block freed, as it soon has in any training run.

    Without this, a peer's temporaries would cost page faults or not, depending on the cases run before it.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)
