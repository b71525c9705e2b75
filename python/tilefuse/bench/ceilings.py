"""A device's measured peak flops and memory bandwidth: the ceilings of a roofline model."""

import functools
from collections.abc import Callable

import torch

from tilefuse.bench.timing import clock
from tilefuse.opinfo.core import MIB, RandomInputs


def flops_per_second(device: torch.device, dtype: torch.dtype, tf32: bool) -> float | None:
    """The CPU's FMA peak (None without the native back end), or a GPU's rate on a large matrix product.

    `tf32` says whether the caller has turned TF32 on.
    """
    if device.type == "cuda":
        return _matmul_rate(device, dtype, tf32)
    try:
        from tilefuse.backends.native import runtime
    except ImportError:
        return None
    return runtime.fma_peak()


@functools.cache  # a GPU's rate is steady, and takes seconds to measure in float32 without TF32
def _matmul_rate(device: torch.device, dtype: torch.dtype, tf32: bool) -> float:
    side = 8192
    matrix = RandomInputs(device, dtype).normal(side, side)
    return 2 * side**3 / _best_seconds(lambda: matrix @ matrix.T, device)


def bytes_per_second(device: torch.device) -> float:
    """Bytes read plus written per second, by `copy_` or `add_`, whichever is higher.

    The buffers are already paged in, and too large for the caches.
    """
    size = (1024 if device.type == "cuda" else 256) * MIB
    source, destination = torch.ones(2, size // 4, dtype=torch.float32, device=device)
    return size * max(
        2 / _best_seconds(lambda: destination.copy_(source), device),
        3 / _best_seconds(lambda: destination.add_(source), device),
    )


def _best_seconds(step: Callable[[], object], device: torch.device) -> float:
    repeats = 10 if device.type == "cuda" else 1  # enough to hide the first launch
    return min(clock(step, repeats, device) for _ in range(8))
