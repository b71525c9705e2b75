"""Ranks an op's designs (alternative algorithms): by the timings of `tilefuse tune`, or else by a cost model.

An op lists the designs that can run a problem within the memory budget, each with what it costs:

    @designs("knn")
    def _designs(problem: Problem) -> dict[str, Cost]:
        queries, rows, width = problem.sizes
        return {"registers": Cost(launches=3, flops=2 * queries * rows * width, bytes=0), ...}

    best = _designs(queries, len(queries), len(bank), queries.shape[1])[0]
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilefuse.backends.tuning.budget import memory_budget
from tilefuse.backends.tuning.file import winners

# What an H100 sustains. Other GPUs have about the same ratio of arithmetic to bandwidth.
_FLOPS_PER_SECOND = {"half": 600e12, "tf32": 300e12, "float32": 50e12}
_BYTES_PER_SECOND = 2.5e12
_SECONDS_PER_LAUNCH = 20e-6  # on the host, from Python

_forced: str | None = None
recorded: list[Any] | None = None  # inside `recording_choices`: the choices that calls have met


class Problem(NamedTuple):
    op: str
    precision: str  # see `precision_of`
    sizes: tuple[int, ...]
    budget: int

    @property
    def lookup_key(self) -> str:
        """The key of this kind of problem in the tuning file."""
        return f"design {self.op} {self.precision}"

    @property
    def exact(self) -> bool:
        """Whether products are exact float32. Those use no tensor cores, and are left to cuBLAS."""
        return self.precision == "float32"

    @property
    def itemsize(self) -> int:
        return 2 if self.precision == "half" else 4


class Cost(NamedTuple):
    """The cost of a forward and a backward pass. Terms common to all designs may be left out."""

    launches: int
    flops: int
    bytes: int
    needs_timing: bool = False  # over 8/6 of eager's flops, so it comes first only if it was timed faster

    def seconds(self, precision: str) -> float:
        on_gpu = self.flops / _FLOPS_PER_SECOND[precision] + self.bytes / _BYTES_PER_SECOND
        return self.launches * _SECONDS_PER_LAUNCH + on_gpu


def tf32_enabled() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def precision_of(dtype: torch.dtype) -> str:
    """How matrices of this dtype are multiplied: "half", "tf32" or "float32"."""
    if dtype == torch.float32:
        return "tf32" if tf32_enabled() else "float32"
    return "half"


def designs(op: str) -> Callable[[Callable[[Problem], dict[str, Cost]]], Callable[..., tuple[str, ...]]]:
    """Turns a function that lists designs into `ranked(like, *sizes)`, which names them best first."""

    def decorate(costs_of: Callable[[Problem], dict[str, Cost]]) -> Callable[..., tuple[str, ...]]:
        def ranked(like: Tensor, *sizes: int) -> tuple[str, ...]:
            stored = winners(like.device)
            key = op, like.dtype, like.dtype == torch.float32 and tf32_enabled(), memory_budget(), _forced
            sizes = tuple(map(int, sizes))  # symbolic sizes cannot be cache keys
            if recorded is None and (known := stored.cache.get((key, sizes))):
                return known
            problem = Problem(op, precision_of(like.dtype), sizes, memory_budget())
            costs, timed = costs_of(problem), stored.nearest(problem.lookup_key, sizes)
            if recorded is not None:
                recorded.append((problem, tuple(costs)))
            return stored.remember(
                (key, sizes), _rank(costs, problem, [_forced, *(timed[1] if timed else ())])
            )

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


@contextlib.contextmanager
def recording_choices() -> Iterator[list[Any]]:
    """Records each (Problem, its designs) and each `plain.Call` that occurs, for `tilefuse tune`.

    Meanwhile no call is sent to the reference for speed.
    """
    global recorded
    previous, recorded = recorded, []
    try:
        yield recorded
    finally:
        recorded = previous


def _rank(costs: dict[str, Cost], problem: Problem, preferred: list[str | None]) -> tuple[str, ...]:
    """`preferred` first, then by cost. A design that is not in `costs` exceeds the budget, and is dropped."""
    by_cost = sorted(costs, key=lambda x: (costs[x].needs_timing, costs[x].seconds(problem.precision)))
    return tuple(dict.fromkeys([*(x for x in preferred if x is not None and x in costs), *by_cost]))
