"""Splitting a long loop among programs. Each split writes a float32 partial, and they are added in order."""

from typing import Any

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.backends.tuning.budget import memory_budget
from tilefuse.kernels.launch import ceil_div, chip
from tilefuse.kernels.tiles import to_int64


def split_count(steps: int, programs: int, device: torch.device, resident: int) -> int:
    """Into how many splits, of `programs` each, to cut `steps`: at most `resident` programs to an SM."""
    return max(1, min(steps, resident * chip(device).processors // programs))


def sum_partials(partials: Tensor | None, dtype: torch.dtype | None) -> Tensor | None:
    return None if partials is None else partials.sum(0).to(dtype)


@triton.jit
def split_range(split: tl.tensor, splits: int, steps: tl.tensor) -> Any:
    """The first of this split's steps, and the one after its last. It may have none."""
    steps = to_int64(steps)
    return (steps * split // splits).to(tl.int32), (steps * (split + 1) // splits).to(tl.int32)


def slab_length(count: int, bytes_each: int, multiple: int = 128) -> int:
    """How many of `count` rows a slab takes: within the memory budget, but at least `multiple`.

    The slabs are of about equal length, and start at multiples of `multiple`, so that they stay aligned.
    """
    max_length = max(1, memory_budget() // (bytes_each * multiple)) * multiple
    if count <= max_length or count * bytes_each <= memory_budget():
        return count
    return ceil_div(ceil_div(count, ceil_div(count, max_length)), multiple) * multiple


def check_counts(**counts: int) -> None:
    """Rows and columns are counted in 32 bits, offsets in 64."""
    for name, count in counts.items():
        if count > 2**30:
            raise ValueError(f"at most 2^30 {name.replace('_', ' ')} are supported; got {count}")
