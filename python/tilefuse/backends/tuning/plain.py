"""Sends a call to the plain PyTorch reference where `tilefuse tune` timed that faster, if memory allows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tilefuse.backends.tuning import designs
from tilefuse.backends.tuning.budget import memory_budget
from tilefuse.backends.tuning.file import winners


class Call(NamedTuple):
    op: str
    precision: str
    sizes: tuple[int, ...]  # of all its tensors

    @property
    def lookup_key(self) -> str:
        return f"plain {self.op} {self.precision}"


def plain_is_faster(op: str, first: Tensor, others: Sequence[Tensor | None]) -> bool:
    """The file holds the reference's peak bytes beyond its results, or None if the kernels were faster."""
    stored = winners(first.device)
    if not stored.entries and designs.recorded is None:
        return False
    sizes = tuple([size for x in (first, *others) if x is not None for size in x.shape])
    call = Call(op, designs.precision_of(first.dtype), sizes)
    if designs.recorded is not None:
        designs.recorded.append(call)
        return False
    if not all(type(size) is int for size in sizes):  # symbolic sizes
        return False
    timed_sizes, peak_bytes = stored.nearest(call.lookup_key, sizes) or (sizes, None)
    if peak_bytes is None:
        return False
    # Memory may be quadratic in any size, as a matrix of logits is in the batch.
    growth = math.prod(max(1, size / timed) ** 2 for size, timed in zip(sizes, timed_sizes, strict=True))
    return peak_bytes * growth <= memory_budget()
