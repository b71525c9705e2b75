import math
from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tilefuse import check
from tilefuse.bench import quick_results, select_cases
from tilefuse.bench.cases import CASES, DEMO_OPS, OPS
from tilefuse.bench.workload import Workload
from tilefuse.opinfo import affinity_readout, dual_stream, ema_update, info_nce, propagate_labels
from tilefuse.opinfo.core import RandomInputs, Target
from tilefuse.opinfo.core.peers import COMPILED, EAGER, formula_peers

CPU, META = torch.device("cpu"), torch.device("meta")
PACKAGES = {
    "lightly": "lightly",
    "faiss flat": "faiss",
    "open_clip": "open_clip",
    "pytorch-metric-learning": "pytorch_metric_learning",
}


@pytest.mark.parametrize("suite", ["cpu", "cuda", "quick"])
def test_every_op_has_cases_with_unique_names_and_either_flops_or_traffic(suite):
    cases = [case for case in CASES if case.suite == suite]
    assert {case.op for case in cases} == set(OPS)
    assert len(set(map(str, cases))) == len(cases)
    assert all(bool(case.flops) != bool(case.traffic) for case in cases)


@pytest.mark.parametrize(
    "case",
    [
        *select_cases(quick=True),
        info_nce.in_batch_case("quick", 37, 20),
        dual_stream.case("quick", 5, (12, 6, 7, 4)),
        dual_stream.case("quick", 5, (3, 6)),
        propagate_labels.case("quick", 5, 13, 29, 3, width=96),  # tiles that the borders cut
    ],
    ids=str,
)
def test_every_peer_computes_what_we_do(case, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # skips the compilation
    workload = Workload(case, CPU)
    steps = []
    for peer in case.peers:
        if package := PACKAGES.get(peer.name):
            pytest.importorskip(package)
        steps.append(workload.peer_step(peer))  # raises if it disagrees
    for step in steps:
        _, gradients = step()
        op = {"clip_loss": "info_nce"}.get(case.op, case.op)
        assert bool(gradients) == (op != "render_views" and bool(check.sample(op).differentiable()))


@pytest.mark.usefixtures("unforced")
@pytest.mark.parametrize("case", select_cases("cuda"), ids=str)
def test_a_gpu_case_and_its_eager_peers_run_on_the_meta_device(case):
    arguments = case.arguments(RandomInputs(META, case.dtype))
    with case.precision():
        ours, *peers = (
            [x.shape for x in tree_leaves(function(*arguments)) if x is not None]
            for function in [case.ours, *(peer.build(*arguments) for peer in case.peers if peer.eager)]
        )
    assert peers == [ours] * len(peers)
    assert all(
        x.is_meta for x in tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.is_floating_point()
    )


def test_every_gpu_case_with_a_peer_should_at_least_match_it():
    targets = {str(case): case.target for case in select_cases("cuda") if case.peers}
    assert all(target.ratio >= 1 for target in targets.values())
    assert targets["clip_loss B=32768 D=768"] == Target(ratio=1.2, memory_share=0.25)
    assert targets["gather_tokens B=4096 L=196 K=49 D=768"] == Target(ratio=1, ceiling_share=0.8)


@pytest.mark.parametrize("before", ["highest", "high", "medium"])
@pytest.mark.parametrize("tf32", [False, True])
def test_a_cases_precision_holds_only_inside_the_block(before, tf32):
    def settings():
        matmul = torch.backends.cuda.matmul
        return matmul.allow_tf32, matmul.fp32_precision, torch.get_float32_matmul_precision()

    case = CASES[0].in_tf32() if tf32 else CASES[0].in_float32()
    with CASES[0].precision():  # undoes this test's own setting
        torch.set_float32_matmul_precision(before)
        outside = settings()
        with case.precision():
            assert settings() == ((True, "tf32", "high") if tf32 else (False, "ieee", "highest"))
        assert settings() == outside
    assert case.dtype == torch.float32


def test_a_compiled_peer_asks_for_one_static_graph(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: (function, options))
    eager, compiled = formula_peers(torch.sin, torch.cos)
    assert (eager.name, eager.build()) == (EAGER, torch.sin)
    assert (compiled.name, compiled.build()) == (COMPILED, (torch.cos, {"fullgraph": True, "dynamic": False}))


def test_the_attention_peer_takes_the_flash_path():
    arguments = affinity_readout.case("quick", 1, 32, 16).arguments(RandomInputs(CPU))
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


def test_the_ema_case_has_the_parameters_of_vit_small():
    shapes = ema_update.vit_shapes(384, 12)
    assert (len(shapes), sum(map(math.prod, shapes))) == (150, 21_665_664)


def test_window_pairs_exclude_positions_beyond_the_border():
    assert [propagate_labels.pairs_within(5, radius) for radius in (0, 1, 9)] == [5, 13, 25]


def test_cases_are_selected_by_op_and_by_name():
    chosen = select_cases(only=["poly", "nt_xent:B=256", "poly"])
    assert list(map(str, chosen)) == ["nt_xent B=256 D=128", "poly B=4096 H=1024"]
    with pytest.raises(ValueError, match="no benchmark of 'ntxent'"):
        select_cases(only=["ntxent"])
    with pytest.raises(ValueError, match="no case of poly has 'B=7'"):
        select_cases(only=["poly:B=7"])


def test_quick_results_time_each_op_against_its_eager_peers():
    results = quick_results()
    assert [result.op for result in results] == list(DEMO_OPS)
    assert all(result.seconds > 0 and EAGER in result.peer_seconds for result in results)
    assert list(results[DEMO_OPS.index("dual_stream")].peer_seconds) == [EAGER, "QR form"]


def test_quick_results_raise_where_a_time_is_missing(monkeypatch):
    broken = replace(select_cases(only=["poly"], quick=True)[0], ours=lambda *_: 1 / 0)
    monkeypatch.setattr("tilefuse.bench.runner.select_cases", lambda *_, **__: [broken])
    with pytest.raises(RuntimeError, match=r"tilefuse could not be timed on poly.*ZeroDivisionError"):
        quick_results()
