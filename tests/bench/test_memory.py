import json
import platform

import pytest
import torch

from tests.support.process import output_of
from tilefuse.bench import memory
from tilefuse.opinfo.core import MIB

CPU = torch.device("cpu")
SIZE = 24 * MIB


def print_peaks():
    def step():
        return len(b"x" * SIZE)  # torch knows nothing of it, and it is freed before the step ends

    step()
    print(json.dumps([memory.peak_bytes(step, CPU), memory.peak_bytes(lambda: None, CPU)]))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the CPU's memory is measured with glibc")
def test_peak_memory_sees_a_temporary_from_malloc():
    # In a new process, because earlier tests leave this one's allocator in any state.
    temporary, nothing = json.loads(
        output_of("from tests.bench.test_memory import print_peaks; print_peaks()")
    )
    if temporary is nothing is None:
        pytest.skip("this system does not show the resident peak")
    assert SIZE * 0.9 < temporary < SIZE * 1.2
    assert nothing < 2 * MIB


def test_peak_memory_is_not_measured_where_it_would_be_wrong(monkeypatch):
    monkeypatch.setattr(memory, "_resident_peak", lambda step: 0)  # an allocator that keeps its pages
    assert memory.peak_bytes(lambda: None, CPU) is None
