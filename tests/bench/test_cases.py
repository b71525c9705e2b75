import math
from dataclasses import replace

import pytest
import torch

from tilefuse import check
from tilefuse.bench import quick_results, select_cases
from tilefuse.bench.case import Draw
from tilefuse.bench.cases import (
    CASES,
    DEMO_OPS,
    OPS,
    affinity_readout,
    dual_stream,
    ema_update,
    propagate_labels,
)
from tilefuse.bench.peers import COMPILED, EAGER, pytorch
from tilefuse.bench.workload import Workload

CPU = torch.device("cpu")


@pytest.mark.parametrize("suite", ["cpu", "cuda", "quick"])
def test_every_op_has_cases_with_their_own_names_and_one_kind_of_work(suite):
    cases = [case for case in CASES if case.suite == suite]
    assert {case.op for case in cases} == set(OPS)
    assert len(set(map(str, cases))) == len(cases)
    assert all(bool(case.flops) != bool(case.traffic) for case in cases)


@pytest.mark.parametrize("case", select_cases(quick=True), ids=lambda case: case.op)
def test_every_peer_computes_what_we_do(case, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # its formula, without the wait
    workload = Workload(case, CPU)
    steps = []
    for peer in case.peers:
        if package := {"lightly": "lightly", "faiss flat": "faiss"}.get(peer.name):
            pytest.importorskip(package)
        steps.append(workload.peer_step(peer))  # raises if it disagrees
    for step in steps:
        _, gradients = step()
        assert bool(gradients) == bool(check.sample(case.op).differentiable())


def test_a_compiled_peer_asks_for_one_static_graph(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: (function, options))
    eager, compiled = pytorch(torch.sin, torch.cos)
    assert (eager.name, eager.build()) == (EAGER, torch.sin)
    assert (compiled.name, compiled.build()) == (COMPILED, (torch.cos, {"fullgraph": True, "dynamic": False}))


def test_the_attention_peer_takes_the_flash_path():
    arguments = affinity_readout.case("quick", 1, 32, 16).arguments(Draw(CPU))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        assert affinity_readout.attention(*arguments).shape == (1, 16, 16)


@pytest.mark.parametrize(
    ("widths", "flops"),
    [
        ((2, 3), 6 * 3 * 2),
        ((2, 3, 5), 6 * 3 * 2 + 8 * 2 * 15 + 8 * 15),
        ((7, 3, 5, 2), 6 * 3 * 7 + 5 * 3 * 15 + 8 * 15 + 8 * 3 * 10 + 8 * 10),
    ],
)
def test_the_dual_streams_flops(widths, flops):
    assert dual_stream.flops_per_sample(widths) == flops


def test_the_averages_are_shaped_as_vit_s():
    shapes = ema_update.shapes(384, 12)
    assert (len(shapes), sum(map(math.prod, shapes))) == (150, 21_665_664)


def test_a_windows_work_leaves_out_what_the_border_cuts():
    assert [propagate_labels.within(5, radius) for radius in (0, 1, 9)] == [5, 13, 25]


def test_cases_are_selected_by_op_and_by_name():
    chosen = select_cases(only=["poly", "nt_xent:B=256", "poly"])
    assert list(map(str, chosen)) == ["nt_xent B=256 D=128", "poly B=4096 H=1024"]
    with pytest.raises(ValueError, match="no benchmark of 'ntxent'"):
        select_cases(only=["ntxent"])
    with pytest.raises(ValueError, match="no case of poly has 'B=7'"):
        select_cases(only=["poly:B=7"])


def test_quick_results_time_each_op_against_eager_alone():
    results = quick_results()
    assert [result.op for result in results] == list(DEMO_OPS)
    assert all(result.seconds > 0 and list(result.peer_seconds) == [EAGER] for result in results)


def test_quick_results_raise_where_a_time_is_missing(monkeypatch):
    broken = replace(select_cases(only=["poly"], quick=True)[0], ours=lambda *_: 1 / 0)
    monkeypatch.setattr("tilefuse.bench.runner.select_cases", lambda *_, **__: [broken])
    with pytest.raises(RuntimeError, match=r"tilefuse could not be timed on poly.*ZeroDivisionError"):
        quick_results()
