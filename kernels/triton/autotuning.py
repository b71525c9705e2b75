"""Launch settings that were timed: by `tilefuse tune`, which stores them, or under TILEFUSE_AUTOTUNE=1."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import triton
import triton.testing
from tilefuse.backends.tuning.file import Winners, winners

if TYPE_CHECKING:
    from tilefuse.kernels.launch import Launch, Table

Timer = Callable[["Launch"], float]  # -> seconds

_HIDDEN_SECONDS = 10e-6  # a kernel this short ends before the host has launched the next
_MAX_SIZE_RATIO = 4  # a timing serves launches up to this many times as large or as small

_in_process: dict[torch.device, Winners] = {}  # TILEFUSE_AUTOTUNE's
_searching: tuple[Winners, Timer] | None = None


@contextlib.contextmanager
def searching(found: Winners, timer: Timer) -> Iterator[None]:
    """Each new launch, on any thread, tries all its variations. The fastest are used, and go in `found`."""
    global _searching
    previous, _searching = _searching, (found, timer)
    try:
        yield
    finally:
        _searching = previous


def tuned(
    planned: "Launch", plan: Callable[[dict[str, Any]], "Launch"], table: "Table", first: Tensor
) -> "Launch":
    """`planned` with the best settings known. `plan` makes a launch from settings."""
    device, search = first.device, _searching
    if search is None and os.environ.get("TILEFUSE_AUTOTUNE") == "1":
        search = _in_process.setdefault(device, Winners()), gpu_seconds
    known = search[0] if search else winners(device)
    if not search and not known.entries:
        return planned
    key, sizes = _tuning_key(planned, first), (math.prod(planned.grid), first.numel())
    if entry := known.nearest(key, sizes, 1 if search else _MAX_SIZE_RATIO):
        return plan(entry[1]) if entry[1] else planned
    if not search or (first.is_cuda and torch.cuda.is_current_stream_capturing()):
        return planned  # timing waits for the GPU, which a capture forbids
    settings = _fastest(planned, plan, table, search[1])
    known.record(key, sizes, settings)
    return plan(settings) if settings else planned


def gpu_seconds(trial: "Launch") -> float:
    try:
        return triton.testing.do_bench(trial.run, warmup=2, rep=10, return_mode="median") / 1e3
    except (triton.OutOfResources, triton.runtime.errors.PTXASError):
        return math.inf


def _tuning_key(planned: "Launch", first: Tensor) -> str:
    """What selects the kernel's code, and so the registers and shared memory that it needs."""
    values = [getattr(x, "__name__", x) for x in planned.keywords.values()]
    nones = "".join(["-" if x is None else "x" for x in planned.arguments])
    return f"launch {planned.kernel.fn.__module__}.{planned.kernel.__name__} {first.dtype} {nones} {values}"


def _fastest(
    planned: "Launch", plan: Callable[[dict[str, Any]], "Launch"], table: "Table", timer: Timer
) -> dict[str, int] | None:
    """Of the table's block sizes, each with several counts of warps and stages. None if `planned` stays."""
    best, best_seconds = None, timer(planned)
    tried = [planned.keywords]
    for entry, warps, stages in itertools.product(table.entries.values(), (4, 8), (2, 3, 4)):
        settings = entry | {"num_warps": warps, "num_stages": stages}
        trial = plan(settings)
        if best_seconds > _HIDDEN_SECONDS and trial.keywords not in tried:
            tried.append(trial.keywords)
            if (seconds := timer(trial)) < 0.98 * best_seconds:  # a smaller gain is noise
                best, best_seconds = settings, seconds
    return best
