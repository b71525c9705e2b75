"""The time that a step's kernels take on a GPU, without the host's time to launch them."""

import statistics
import warnings
from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from tilefuse.bench.timing import time_steps

GRAPH, PROFILER = "CUDA graph", "profiler"
_PROFILED_STEPS = 5


def kernel_seconds(
    step: Callable[[], object], device: torch.device, seconds: float
) -> tuple[float, str] | tuple[None, None]:
    """Returns (seconds, GRAPH or PROFILER). The step must have run before.

    The graph is freed on return. Each holds its step's whole memory, so several might not fit.
    """
    with torch.cuda.device(device):
        try:
            graph = _capture(step)
        except RuntimeError:
            graph = None  # profiled below, once the traceback has released the step's tensors
        if graph is not None:
            return statistics.median(time_steps({GRAPH: graph.replay}, device, seconds)[GRAPH]), GRAPH
        try:
            profiled = _profiled_seconds(step)
        except RuntimeError:
            profiled = 0.0
    return (profiled, PROFILER) if profiled else (None, None)  # without CUPTI the profiler sees no kernel


def _capture(step: Callable[[], object]) -> torch.cuda.CUDAGraph:
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    # `torch.cuda.graph` does not restore the current stream if the capture fails. This block does.
    with torch.cuda.stream(stream):
        step()  # libraries set up their workspaces for a new stream
        _run_without_sync(step)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            step()
    return graph


def _run_without_sync(step: Callable[[], object]) -> None:
    """Raises if the step syncs with the GPU. Inside a capture, that would leave CUDA in an error state."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(previous)


def _profiled_seconds(step: Callable[[], object]) -> float:
    """The sum of the kernels' and copies' durations. Unlike a graph's time, it has no gaps between them."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        for _ in range(_PROFILED_STEPS):
            step()
        torch.cuda.synchronize()
    # A CPU operator's event and an annotation repeat the time of the kernels under them.
    kernels = [x for x in profiler.events() if x.device_type == DeviceType.CUDA and not x.is_user_annotation]
    return sum(x.self_device_time_total for x in kernels) / 1e6 / _PROFILED_STEPS
