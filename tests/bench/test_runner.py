import contextlib
import importlib
from dataclasses import replace
from functools import partial

import pytest
import torch

from tilefuse.bench import allocator, ceilings, run_case, timing
from tilefuse.opinfo.core import Case, Target
from tilefuse.opinfo.core.peers import Peer, eager_peer, formula_peers, variant_peers

CPU = torch.device("cpu")
SQUARE = Case(
    "square", "N=8", "quick", lambda inputs: (inputs.normal(8, grad=True),), torch.square, [], traffic=40
)


@pytest.fixture(autouse=True)
def known_ceiling(monkeypatch):
    monkeypatch.setattr(ceilings, "bytes_per_second", lambda device: 1e9)


def run(**changes):
    return run_case(replace(SQUARE, **changes), CPU, seconds=1e-3, compiled=False)


def test_a_result_counts_its_work_and_its_outputs_and_gradients():
    result = run(peers=[eager_peer("product", lambda x: x * x)])
    assert (result.work, result.work_unit, result.ceiling, result.output_bytes) == (160, "B", 1e9, 64)
    assert result.ours.rounds == result.peers[0].rounds >= 7
    assert not result.faulty


def test_an_op_without_gradients_is_run_forward_only():
    result = run(arguments=lambda inputs: (inputs.normal(8),), peers=[eager_peer("product", lambda x: x * x)])
    assert (result.output_bytes, list(result.peer_seconds)) == (32, ["product"])


def test_an_output_without_a_gradient_is_compared_too():
    def with_sum(factor):
        return lambda x: (x * x, factor * x.detach().sum())

    result = run(ours=with_sum(1), peers=[eager_peer("right", with_sum(1)), eager_peer("wrong", with_sum(2))])
    assert list(result.peer_seconds) == ["right"]
    assert "output 1 differs" in result.peers[1].absence


def test_an_op_in_place_is_compared_by_what_it_changes():
    def shrinking(fraction):
        return lambda tensors: torch._foreach_mul_(tensors, 1 - fraction)

    result = run(
        arguments=lambda inputs: ([inputs.normal(8), inputs.normal(3)],),
        ours=shrinking(1e-4),
        peers=[eager_peer("right", shrinking(1e-4)), eager_peer("wrong", shrinking(2e-4))],
        in_place=True,
    )
    assert (result.output_bytes, list(result.peer_seconds)) == (0, ["right"])


@pytest.mark.parametrize(("peak", "met"), [(164, True), (165, False), (None, None)])
def test_a_target_for_scratch_memory_leaves_out_the_outputs_and_gradients(monkeypatch, peak, met):
    monkeypatch.setattr("tilefuse.bench.runner.peak_bytes", lambda step, device: peak)
    assert run(target=Target(scratch_bytes=100)).met is met


@pytest.mark.parametrize(
    ("function", "absence"),
    [
        (lambda x: x * x + 0.1, "output 0 differs"),
        (lambda x: x * x.detach(), "gradient 0 differs from ours by 0.5"),
        (lambda x: x * torch.nan, "output 0 differs"),
        (lambda x: (x * x)[None], "shapes"),
        (lambda x: (x * x, x + 1), "shapes"),
    ],
)
def test_a_peer_that_disagrees_is_not_timed(function, absence):
    result = run(peers=[eager_peer("wrong", function)])
    assert absence in result.peers[0].absence
    assert (result.peer_seconds, result.faulty) == ({}, True)


def test_a_peer_that_cannot_run_is_kept_with_the_reason():
    def without_compiler(x):
        raise RuntimeError("no compiler\nand a long story")

    result = run(
        peers=[
            *formula_peers(torch.square),
            *variant_peers("product", lambda x: x * x),
            Peer("optional", lambda x: importlib.import_module("no_such_peer")),
            Peer("outdated", lambda x: importlib.import_module("json.newer")),
            eager_peer("greedy", lambda x: torch.empty(2**60, dtype=torch.uint8)),
            eager_peer("broken", without_compiler),
        ]
    )
    assert {peer.name: peer.absence for peer in result.peers} == {
        "eager": None,
        "torch.compile": "skipped",
        "product": None,
        "product, torch.compile": "skipped",
        "optional": "no_such_peer is not installed",
        "outdated": "ModuleNotFoundError: No module named 'json.newer'",
        "greedy": "out of memory",
        "broken": "RuntimeError: no compiler",
    }
    assert not result.faulty


def test_our_own_failure_is_a_faulty_result():
    result = run(ours=lambda x: 1 / 0)
    assert (result.ours.absence, result.faulty) == ("ZeroDivisionError: division by zero", True)


def test_steps_are_timed_in_interleaved_rounds_and_a_slow_one_once(monkeypatch):
    order = []

    def clock(step, repeats, device):
        order.append(step())
        return {"a": 1.0, "b": 2.0, "slow": 60.0}[step()]

    monkeypatch.setattr(timing, "clock", clock)
    samples = timing.time_steps({name: lambda name=name: name for name in ("a", "slow", "b")}, CPU, 0)
    assert samples == {"a": [1.0] * 7, "slow": [60.0], "b": [2.0] * 7}
    assert order[3:9] == list("abbaab")


def test_slow_steps_get_fewer_rounds(monkeypatch):
    monkeypatch.setattr(timing, "clock", lambda *_: 4.0)
    assert timing.time_steps({"a": None, "b": None}, CPU, 0) == {"a": [4.0] * 3, "b": [4.0] * 3}


def test_a_sample_in_which_the_process_grew_is_taken_again(monkeypatch):
    resident, samples = [0], iter([1.0, 5.0, 4.0, *[1.0] * 7])

    def clock(step, repeats, device):
        seconds = next(samples)
        resident[0] += 2**24 * (seconds > 1)
        return seconds

    monkeypatch.setattr(timing, "clock", clock)
    monkeypatch.setattr(timing, "_resident_bytes", lambda: resident[0])
    assert timing.time_steps({"a": None}, CPU, 0) == {"a": [1.0] * 7}


@pytest.mark.parametrize("keep_pages", [True, False])
def test_steps_are_timed_with_the_allocator_that_the_result_names(monkeypatch, keep_pages):
    in_force, seen = [allocator.DEFAULT], set()

    @contextlib.contextmanager
    def pages_kept():
        in_force.append(allocator.KEPT)
        yield allocator.KEPT
        in_force.pop()

    monkeypatch.setattr("tilefuse.bench.runner.pages_kept", pages_kept)
    monkeypatch.setattr(timing, "clock", lambda *_: seen.add(in_force[-1]) or 1.0)
    monkeypatch.setattr("tilefuse.bench.runner.peak_bytes", lambda *_: len(in_force))
    result = run_case(SQUARE, CPU, seconds=0, keep_pages=keep_pages)
    assert seen == {result.allocator} == {allocator.KEPT if keep_pages else allocator.DEFAULT}
    assert result.ours.peak_bytes == 1  # memory is measured outside


def test_every_step_runs_in_the_cases_precision():
    seen = set()

    def square(x):
        seen.add(torch.backends.cuda.matmul.fp32_precision)
        return x * x

    result = run(ours=square, peers=[eager_peer("peer", square)], tf32=True)
    assert (seen, result.precision) == ({"tf32"}, "TF32")


def test_one_function_compiles_for_more_shapes_than_the_recompile_limit(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    peers = formula_peers(lambda x: x * x)
    with torch._dynamo.config.patch(recompile_limit=1):
        for size in (2, 3):
            case = replace(SQUARE, arguments=lambda inputs, size=size: (inputs.normal(size),), peers=peers)
            assert run_case(case, CPU, seconds=0, time_alone=True).absent_peers == []
