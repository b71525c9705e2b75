import json
import platform
import resource

import pytest
import torch

from tests.support.process import output_of
from tilefuse.bench import allocator
from tilefuse.bench.memory import peak_bytes
from tilefuse.opinfo.core import MIB

SIZE = 48 * MIB  # glibc would map it afresh each time


def fill(size=SIZE):
    return torch.ones(size, dtype=torch.uint8)


def fewest_faults():
    counts = []
    for _ in range(12):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        fill()
        counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return min(counts)


def growing_temporaries():
    """Each is freed before the next, and pins the heap above it."""
    pins = []
    for size in (SIZE, SIZE + MIB, SIZE + 2 * MIB):
        temporary = fill(size)
        pins += [bytearray(100_000) for _ in range(8)]
        del temporary


def print_observations():
    seen = {"before": fewest_faults()}
    with allocator.pages_kept() as seen["allocator"]:
        seen["inside"] = fewest_faults()
    # The heap may be left with free blocks, which a tensor would reuse whatever the settings are.
    plugs = [torch.empty(SIZE, dtype=torch.uint8) for _ in range(32)]
    seen["after"] = fewest_faults()
    del plugs
    with allocator.pages_kept():
        hole, pin = fill(8 * SIZE), fill(9 * SIZE)
        del hole
    seen["peak"] = peak_bytes(growing_temporaries, torch.device("cpu"))
    del pin
    print(json.dumps(seen))


@pytest.fixture(scope="module")
def seen():
    # In a new process, because earlier tests leave this one's allocator in any state.
    if (platform.libc_ver()[0], platform.machine()) != ("glibc", "x86_64"):
        pytest.skip("elsewhere, PyTorch's tensors may not come from glibc")
    return json.loads(output_of("from tests.bench.test_allocator import *; print_observations()"))


def test_pages_are_kept_only_inside_the_block(seen):
    huge = allocator.huge_page_mode() in ("always", "madvise")
    assert seen["allocator"] in ((allocator.KEPT, allocator.KEPT_HUGE) if huge else (allocator.KEPT,))
    min_faults = SIZE // (2 * MIB)  # if every page were huge
    assert seen["inside"] < min_faults / 4
    assert min(seen["before"], seen["after"]) >= min_faults


def test_a_free_block_left_in_the_heap_does_not_raise_a_later_peak(seen):
    if seen["peak"] is None:
        pytest.skip("this system does not show the resident peak")
    assert SIZE < seen["peak"] < 1.25 * SIZE


@pytest.mark.parametrize(("name", "fake"), [("_glibc", lambda: None), ("_heap", lambda: range(0))])
def test_settings_that_had_no_effect_are_not_reported(monkeypatch, name, fake):
    monkeypatch.setattr(allocator, name, fake)
    with allocator.pages_kept() as name:
        assert name == allocator.DEFAULT
