"""Runs the cases of `tilefuse bench` under pytest-benchmark: one group per case, one test per contender.

pytest benchmarks [--quick] [--device cuda] [-k "nt_xent and not compile"]
"""

import contextlib

import pytest
import torch

from tilefuse.bench import select_cases
from tilefuse.bench.allocator import pages_kept
from tilefuse.bench.memory import peak_bytes
from tilefuse.bench.results import OURS
from tilefuse.bench.workload import DisagreementError, Workload, explain

WARM_UP_STEPS = 5  # in which the heap grows to its size


def pytest_generate_tests(metafunc):
    option = metafunc.config.option
    entries = [
        pytest.param((case, peer), id=f"{case} {name}".replace("×", "x").replace("→", "-"))
        for case in select_cases(option.device.type, quick=option.quick)
        for name, peer in [(OURS, None), *((peer.name, peer) for peer in case.peers)]
    ]
    metafunc.parametrize("step", entries, indirect=True)


@pytest.fixture
def until_teardown():
    """Enters a context manager for the rest of the test."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def step(request, benchmark, until_teardown):
    """A contender's step, checked against ours. On a GPU it syncs after its kernels."""
    (case, peer), device = request.param, request.config.option.device
    until_teardown(case.precision())
    workload = Workload(case, device)
    try:
        launch = workload.peer_step(peer) if peer else workload.ours
    except DisagreementError:
        raise
    except Exception as error:
        pytest.skip(f"{peer.name} cannot run: {explain(error)}")

    def launch_and_wait():
        launch()
        torch.cuda.synchronize(device)

    benchmark.group = str(case)
    benchmark.extra_info.update(peak_bytes=peak_bytes(launch, device), output_bytes=workload.output_bytes)
    if device.type == "cuda":
        return launch_and_wait
    benchmark.extra_info["allocator"] = until_teardown(pages_kept())
    for _ in range(WARM_UP_STEPS):
        launch()
    return launch


def test_op(benchmark, step):
    benchmark(step)
