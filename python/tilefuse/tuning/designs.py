"""Chooses among an op's designs: by the timings of `tilefuse tune` where there are any, else by their counts.

An op lists the designs that can run a problem within the memory budget, each with what it costs:

    @designs("knn")
    def _designs(problem: Problem) -> dict[str, Cost]:
        queries, rows, width = problem.sizes
        return {"registers": Cost(launches=3, flops=2 * queries * rows * width, bytes=0), ...}

    best = _designs(queries, len(queries), len(bank), queries.shape[1])[0]
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tilefuse.tuning.budget import memory_budget

# What an H100 sustains. Other GPUs have about the same ratio of arithmetic to bandwidth.
_FLOPS_PER_SECOND = {"bfloat16": 600e12, "float16": 600e12, "tf32": 300e12, "float32": 50e12}
_BYTES_PER_SECOND = 2.5e12
_SECONDS_PER_LAUNCH = 20e-6  # on the host, from Python

_forced: str | None = None


class Problem(NamedTuple):
    op: str
    precision: str  # see `precision_of`
    sizes: tuple[int, ...]
    budget: int

    @property
    def exact(self) -> bool:
        """Whether products are exact float32. Those are off the tensor cores, and belong to cuBLAS."""
        return self.precision == "float32"

    @property
    def itemsize(self) -> int:
        return 4 if self.precision in ("float32", "tf32") else 2


class Cost(NamedTuple):
    """A forward and a backward pass. What all designs share may be left out."""

    launches: int
    flops: int
    bytes: int
    needs_timing: bool = False  # it is past 8/6 of eager's flops, so only `tilefuse tune` may choose it

    def seconds(self, precision: str) -> float:
        on_gpu = self.flops / _FLOPS_PER_SECOND[precision] + self.bytes / _BYTES_PER_SECOND
        return self.launches * _SECONDS_PER_LAUNCH + on_gpu


def tf32_enabled() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def precision_of(dtype: torch.dtype) -> str:
    """How matrices of this dtype are multiplied: "bfloat16", "float16", "tf32" or "float32"."""
    if dtype == torch.float32:
        return "tf32" if tf32_enabled() else "float32"
    return "bfloat16" if dtype == torch.bfloat16 else "float16"


def designs(op: str) -> Callable[[Callable[[Problem], dict[str, Cost]]], Callable[..., tuple[str, ...]]]:
    """Turns a function that lists designs into `ranked(like, *sizes)`, which names them best first."""

    def decorate(costs_of: Callable[[Problem], dict[str, Cost]]) -> Callable[..., tuple[str, ...]]:
        def ranked(like: Tensor, *sizes: int) -> tuple[str, ...]:
            problem = Problem(op, precision_of(like.dtype), sizes, memory_budget())
            return _rank(costs_of, problem, like.device, _forced)

        return ranked

    return decorate


@contextlib.contextmanager
def forced_design(name: str) -> Iterator[None]:
    """Puts this design first wherever it can run. It holds for all threads, autograd's too."""
    global _forced
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


@functools.lru_cache(maxsize=1024)
def _rank(
    costs_of: Callable[[Problem], dict[str, Cost]], problem: Problem, device: torch.device, first: str | None
) -> tuple[str, ...]:
    costs = costs_of(problem)
    return tuple(
        sorted(costs, key=lambda x: (x != first, costs[x].needs_timing, costs[x].seconds(problem.precision)))
    )
