"""The logic of the kernels' timing, on a fake of torch.cuda."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.autograd import DeviceType

from tilefuse.bench import ceilings, kernel_time, runner, timing
from tilefuse.bench.kernel_time import GRAPH, PROFILER, kernel_seconds
from tilefuse.bench.workload import Workload
from tilefuse.opinfo.core import Case
from tilefuse.opinfo.core.peers import eager_peer

CUDA = torch.device("cuda")


class FakeGpu:
    """A kernel adds its seconds to the graph being captured, or to the profile, or to the clock."""

    def __init__(self):
        self.sync_mode, self.captured, self.events, self.now, self.has_cupti = 0, None, None, 0.0, True

    def launch(self, seconds):
        if self.captured is not None:
            self.captured.seconds += seconds
        elif self.events is not None and self.has_cupti:
            for kind, annotation in [
                (DeviceType.CUDA, False),
                (DeviceType.CUDA, True),
                (DeviceType.CPU, False),
            ]:
                fields = {"device_type": kind, "is_user_annotation": annotation}
                self.events.append(SimpleNamespace(self_device_time_total=seconds * 1e6, **fields))
        self.now += seconds + 1  # the host takes a second to launch it

    def wait(self):
        assert self.captured is None, "a wait inside a capture leaves CUDA in an error state"
        if self.sync_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")

    def new_graph(self):
        graph = SimpleNamespace(seconds=0.0)
        graph.replay = lambda: setattr(self, "now", self.now + graph.seconds)
        return graph

    @contextlib.contextmanager
    def graph(self, cuda_graph, stream):
        with mock.patch.object(self, "captured", cuda_graph):
            yield

    @contextlib.contextmanager
    def profile(self, activities):
        events = []
        with mock.patch.object(self, "events", events):
            yield SimpleNamespace(events=lambda: events)

    def clock(self, step, repeats, device):
        start = self.now
        step()
        return self.now - start


@pytest.fixture
def gpu(monkeypatch):
    gpu = FakeGpu()
    fakes = {
        "device": contextlib.nullcontext,
        "stream": contextlib.nullcontext,
        "Stream": object,
        "synchronize": gpu.wait,
        "CUDAGraph": gpu.new_graph,
        "graph": gpu.graph,
        "get_sync_debug_mode": lambda: gpu.sync_mode,
        "set_sync_debug_mode": lambda mode: setattr(gpu, "sync_mode", mode),
    }
    monkeypatch.setattr(kernel_time, "torch", SimpleNamespace(cuda=SimpleNamespace(**fakes)))
    monkeypatch.setattr(kernel_time, "profile", gpu.profile)
    monkeypatch.setattr(timing, "clock", gpu.clock)
    return gpu


def test_a_step_is_timed_by_its_graph(gpu):
    assert kernel_seconds(lambda: [gpu.launch(0.25), gpu.launch(0.5)], CUDA, 0) == (0.75, GRAPH)


def test_a_step_that_syncs_is_profiled_and_never_captured(gpu):
    assert kernel_seconds(lambda: [gpu.launch(0.25), gpu.wait()], CUDA, 0) == (0.25, PROFILER)
    assert gpu.sync_mode == 0


def test_a_step_that_cannot_be_captured_is_profiled(gpu):
    def step():
        if gpu.captured:
            raise RuntimeError("this generator is not registered with the graph")
        gpu.launch(0.5)

    assert kernel_seconds(step, CUDA, 0) == (0.5, PROFILER)


def test_an_empty_profile_gives_no_time(gpu):
    gpu.has_cupti = False
    assert kernel_seconds(lambda: [gpu.launch(0.25), gpu.wait()], CUDA, 0) == (None, None)


def test_a_gpu_case_gets_both_times_and_the_ceiling_of_its_precision(gpu, monkeypatch):
    def square(*kernels):
        return lambda x: [gpu.launch(seconds) for seconds in kernels] and x * x

    monkeypatch.setattr(runner, "Workload", lambda case, device: Workload(case, torch.device("cpu")))
    monkeypatch.setattr(runner, "peak_bytes", lambda step, device: 1)
    monkeypatch.setattr(ceilings, "_matmul_rate", lambda device, dtype, tf32: 300.0 if tf32 else 50.0)
    case = Case("square", "N=8", "cuda", lambda inputs: (inputs.normal(8),), square(1), [], flops=8).in_tf32()
    result = runner.run_case(
        replace(case, peers=[eager_peer("eager", square(0.25, 0.25, 0.25))]), CUDA, seconds=0
    )
    assert (result.ratio, result.kernel_ratio, result.ceiling) == (3.75 / 2, 0.75, 300)
