"""A trial's speed, and afterwards the GPU's busy time and the parts of a step."""

import itertools
import math
import time
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from tilefuse.bench.allocator import pages_kept
from tilefuse.bench.train.loops import train
from tilefuse.bench.train.split import split_steps
from tilefuse.bench.train.trial import Trial

_LOG_PERIOD = 10  # the Trainer computes a method's metrics at every tenth step
_PROFILED_STEPS = 10


@dataclass
class Speed:
    images_per_second: float = math.nan
    gpu_busy: float | None = None  # the fraction of a step in which a kernel runs
    splits: dict[str, dict[str, float]] = field(default_factory=dict)  # "fused" or "reference" -> seconds


def measure_speed(trial: Trial, seconds: float, detailed: bool, quick: bool) -> Speed:
    """Times at least `seconds` of steps. If `detailed`, more steps follow, under hooks or the profiler."""
    speed = Speed()
    schedule: Generator[None, None, None] | None = None

    def on_step(method: nn.Module) -> bool:
        nonlocal schedule
        schedule = schedule or _schedule(trial, method, speed, seconds, detailed, quick)
        return next(schedule, True) is None

    with pages_kept(huge=False):
        train(trial, on_step)
    return speed


def _schedule(
    trial: Trial, method: nn.Module, speed: Speed, seconds: float, detailed: bool, quick: bool
) -> Generator[None, None, None]:
    """Starts after the first step, and yields while each later one is taken."""
    device, name = trial.device, trial.case.method
    # A DataLoader's workers deliver their batches together, so only whole rounds of them are timed.
    period = max(trial.workers or 0, 1) if trial.lightly else 1 if quick else _LOG_PERIOD
    yield  # the optimizer has made its state, and whatever is compiled has run twice
    # This uses up the batches that were made ahead. On a GPU, each worker has had the time to make two.
    if device.type == "cuda":
        yield from _timed_steps(device, seconds / 3, 2 * period)
    elif not quick:
        yield from _timed_steps(device, seconds / 3, period if trial.lightly else 1)
    step_seconds = yield from _timed_steps(device, seconds, period)
    speed.images_per_second = trial.case.settings.batch_size / step_seconds
    if detailed and not trial.lightly:
        steps = 1 if quick else 5
        speed.splits["fused"] = yield from split_steps(method, name, device, steps)
        if trial.cache is None:
            yield from split_steps(method, name, device, 1, reference=True)  # the heap grows
            speed.splits["reference"] = yield from split_steps(method, name, device, steps, reference=True)
    if detailed and device.type == "cuda":
        # The profiler slows the host, so the kernels' time is set against a step that ran without it.
        busy_seconds = yield from _busy_seconds(device)
        speed.gpu_busy = min(busy_seconds / step_seconds, 1.0) or None  # without CUPTI it sees no kernel


def _timed_steps(device: torch.device, seconds: float, period: int) -> Generator[None, None, float]:
    """Returns a step's mean time, over a multiple of `period` steps that lasts at least `seconds`."""
    start = _clock(device)
    for steps in itertools.count(1):
        yield
        if steps % period == 0 and time.perf_counter() - start >= seconds:
            break
    return (_clock(device) - start) / steps


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _busy_seconds(device: torch.device) -> Generator[None, None, float]:
    """Returns the time in a step during which a kernel runs. Copies from the host do not count."""
    torch.cuda.synchronize(device)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(_PROFILED_STEPS):
            yield
        torch.cuda.synchronize(device)
    microseconds = union_length(
        (event.time_range.start, event.time_range.end)
        for event in profiler.events()
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation and "HtoD" not in event.name
    )
    return microseconds / 1e6 / _PROFILED_STEPS


def union_length(intervals: Iterable[tuple[float, float]]) -> float:
    """Kernels in different streams overlap, and that time counts once."""
    total, covered = 0.0, -math.inf
    for start, end in sorted(intervals):
        total += max(end - max(start, covered), 0)
        covered = max(covered, end)
    return total
