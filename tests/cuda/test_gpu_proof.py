"""How scripts/gpu_proof.py runs and records its stages, on small stages that need no GPU."""

import json
import os
import sys

import pytest
import torch

from scripts import gpu_proof
from scripts.gpu_proof import Stage


def python(name, code, **options):
    return Stage(name, 1, [[sys.executable, "-c", code]], **options)


@pytest.fixture
def prove(tmp_path):
    def run(*stages, only=None, seconds=600):
        out = tmp_path / "gpu.json"
        passed = gpu_proof.prove(stages, only or [x.name for x in stages], tmp_path, out, seconds, "a GPU")
        return passed, json.loads(out.read_text())

    return run


def test_later_stages_run_after_one_fails_or_is_skipped(prove, tmp_path):
    passed, record = prove(
        python("broken", "raise SystemExit('the cause')"),
        python("unequipped", "", packages=["absent_package"], programs=["absent-program"]),
        python(
            "last", f"import shutil; shutil.copy({str(tmp_path / 'gpu.json')!r}, {str(tmp_path / 'then')!r})"
        ),
    )
    broken, unequipped, last = record["stages"].values()
    assert (passed, record["proved"]) == (False, False)
    assert (broken["status"], broken["end_of_log"]) == ("failed", ["the cause"])
    assert unequipped == {
        "status": "skipped",
        "reason": "it needs the Python package absent_package and the program absent-program",
    }
    assert last["status"] == "passed"
    meanwhile = json.loads((tmp_path / "then").read_text())["stages"]
    assert meanwhile == record["stages"] | {"last": {"status": "skipped", "reason": "not reached"}}


def test_concurrent_stages_run_at_the_same_time(prove, tmp_path):
    """Opening one end of a pipe waits for the other."""
    os.mkfifo(pipe := tmp_path / "pipe")
    ends = [python(mode, f"open({str(pipe)!r}, {mode!r})", concurrent=True) for mode in "rw"]
    assert prove(*ends, seconds=60)[0]


def test_the_benchmark_has_the_gpu_to_itself(tmp_path):
    rounds = gpu_proof.rounds(gpu_proof.plan(tmp_path, workers=2))
    assert [[stage.name for stage in group] for group in rounds] == [
        ["build"],
        ["graphs-and-streams"],
        ["ops", "memcheck", "racecheck"],
        ["tune"],
        ["training"],
        ["benchmark"],
    ]


def test_a_stage_that_never_ends_is_stopped(prove, monkeypatch):
    monkeypatch.setattr(gpu_proof, "GRACE_SECONDS", 0.1)
    stubborn = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); signal.pause()"
    passed, record = prove(python("endless", stubborn), seconds=0.2)
    assert not passed
    assert "out of time" in record["stages"]["endless"]["reason"]


@pytest.mark.parametrize(("inside", "status"), [("", "passed"), ("<skipped/>", "failed")])
def test_skipped_tests_prove_nothing(prove, tmp_path, inside, status):
    (tmp_path / "tests.xml").write_text(f"<testsuite><testcase name='a'>{inside}</testcase></testsuite>")
    assert prove(python("tests", ""))[1]["stages"]["tests"]["status"] == status


def test_some_stages_alone_are_no_proof(prove):
    passed, record = prove(python("first", ""), python("second", ""), only=["first"])
    assert (passed, record["proved"]) == (True, False)


def test_the_benchmark_report_joins_the_results(prove, tmp_path):
    (tmp_path / "benchmark.json").write_text('{"results": [1]}')
    passed, record = prove(python("benchmark", ""))
    assert (passed, record["proved"], record["results"]) == (True, True, [1])


def test_the_training_report_joins_the_results_unless_it_was_cut_short(prove, tmp_path):
    (tmp_path / "training.json").write_text('{"cases": [1]}')
    assert prove(python("training", ""))[1]["training"] == {"cases": [1]}
    (tmp_path / "training.json").write_text('{"cas')
    assert "training" not in prove(python("training", ""))[1]


def test_training_is_skipped_without_the_train_extra(prove, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    (stage,) = (x for x in gpu_proof.plan(tmp_path, workers=1) if x.name == "training")
    outcome = prove(stage)[1]["stages"]["training"]
    assert outcome["status"] == "skipped"
    assert "the Python package timm" in outcome["reason"]


def test_with_no_gpu_it_says_so_and_keeps_earlier_results(tmp_path, monkeypatch):
    out = tmp_path / "gpu.json"
    out.write_text("earlier")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu_proof.py", "--out", str(out)])
    with pytest.raises(SystemExit, match="needs a CUDA GPU"):
        gpu_proof.main()
    assert out.read_text() == "earlier"
