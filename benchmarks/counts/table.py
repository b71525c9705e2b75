"""The counts of the GPU benchmark's cases, beside those of eager PyTorch."""

import functools
import itertools
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.counts.recorder import Counts, count
from benchmarks.tables import table
from tilefuse.bench import select_cases
from tilefuse.opinfo.core import MIB, Case, RandomInputs

CASES = {str(case): case for case in select_cases("cuda")}
HEADER = [
    "case",
    "launches",
    "eager's",
    "GFLOP",
    "over eager's",
    "MiB moved",
    "eager's",
    "peak MiB",
    "eager's",
]


class Row(NamedTuple):
    ours: Counts
    eager: Counts | None  # the plain-PyTorch peer with the fewest flops, then the fewest bytes


def count_case(case: Case, function=None, architecture: str = "sm_90") -> Counts:
    """A forward pass and, if the op has one, a backward pass. `function` builds a peer from the arguments."""
    arguments = case.arguments(RandomInputs(torch.device("meta"), case.dtype))
    if case.in_place:
        arguments = _at_distinct_addresses(arguments)
    leaves = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.requires_grad]
    call = function(*arguments) if function else case.ours

    def step() -> None:
        outputs = call(*arguments)
        if leaves:
            with_grad = [x for x in tree_leaves(outputs) if x.requires_grad]
            torch.autograd.grad(with_grad, leaves, [torch.empty_like(x) for x in with_grad])

    with case.precision():
        return count(step, architecture)


def _at_distinct_addresses(arguments):
    """Meta tensors all have address 0, which `ema_update_` would mistake for tied weights."""
    offsets = itertools.count(0, 2**32)

    def moved(x):
        offset = next(offsets)
        return x.new_empty(offset + x.numel())[offset:].view(x.shape)

    return tree_map_only(torch.Tensor, moved, arguments)


@functools.cache
def row(name: str) -> Row:
    case = CASES[name]
    peers = [count_case(case, peer.build) for peer in case.peers if peer.eager]
    return Row(count_case(case), min(peers, key=lambda x: (x.flops, x.bytes), default=None))


def markdown() -> str:
    return table(HEADER, [_cells(name, *row(name)) for name in CASES])


def _cells(name: str, ours: Counts, eager: Counts | None) -> list[str]:
    def pair(figure) -> list[str]:
        return [f"{figure(x):,.0f}" if x else "" for x in (ours, eager)]

    flops = f"{ours.flops / 1e9:,.{1 if ours.flops < 1e11 else 0}f}" if ours.flops else ""
    ratio = f"{ours.flops / eager.flops:.2f}" if ours.flops and eager and eager.flops else ""
    memory = *pair(lambda x: x.bytes / MIB), *pair(lambda x: x.peak_bytes / MIB)
    if CASES[name].in_place:  # its kernel finds the tensors through a table of addresses
        memory = ("",) * 4
    return [name, *pair(lambda x: x.launches), flops, ratio, *memory]
