import pytest

from scripts import gpu_benchmark
from tilefuse import bench
from tilefuse.bench.reports import results_of

ORDER = gpu_benchmark.in_order(bench.select_cases("cuda"))


def test_cases_with_their_own_targets_come_first_and_the_rest_go_round_robin():
    names = list(map(str, ORDER))
    assert sorted(names) == sorted(map(str, bench.select_cases("cuda")))
    assert names[0] == "nt_xent B=8192 D=128"
    named = sum(case.target not in (None, gpu_benchmark.PARITY) for case in ORDER)
    assert names.index("clip_loss B=32768 D=768") < names.index("nt_xent B=262144 D=128") < named
    ops = {case.op for case in ORDER[named:]}
    assert {case.op for case in ORDER[named : named + len(ops)]} == ops


def test_a_run_that_is_cut_short_keeps_its_cases_and_can_be_resumed(tmp_path, monkeypatch):
    out, ran = tmp_path / "gpu.json", []

    def run_case(case, device, seconds):
        ran.append(str(case))
        if len(ran) == 3:
            raise KeyboardInterrupt
        return bench.Result(case.op, case.name, "cpu", "bfloat16", bench.Measurement("tilefuse", seconds=1))

    def saved():
        return [result.title for result in results_of(bench.load_report(out))]

    monkeypatch.setattr(bench, "run_case", run_case)
    monkeypatch.setattr(bench, "select_cases", lambda device: ORDER[:4])
    with pytest.raises(KeyboardInterrupt):
        gpu_benchmark.main([str(out)])
    assert saved() == ran[:2]
    assert gpu_benchmark.main([str(out), "--resume"]) == 0
    assert saved() == list(map(str, ORDER[:4])) == ran[:2] + ran[3:]
