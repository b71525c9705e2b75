import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tilefuse
from tilefuse.bench import select_cases
from tilefuse.check import Check


def test_version(command):
    assert command("--version") == (0, f"tilefuse {tilefuse.__version__}\n", "")


def test_no_arguments_list_the_commands_and_skip_the_heavy_imports():
    line = [sys.executable, "-X", "importtime", "-m", "tilefuse"]
    run = subprocess.run(line, capture_output=True, text=True, check=True)
    assert all(name in run.stdout for name in ("bench", "check", "demo", "eval", "info", "train"))
    imported = {row.rpartition("|")[2].strip() for row in run.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"accelerate", "matplotlib", "sklearn", "timm"}
    assert not imported & {
        f"tilefuse.{name}" for name in ("bench", "check", "demo", "evaluation", "training")
    }


def test_info_lists_the_back_ends_and_why_any_is_unavailable(command):
    machine = json.loads(command("info --json")[1])
    assert machine["threads"] == torch.get_num_threads()
    assert machine["backends"]["native"] is None
    assert machine["instruction_set"] in machine["instruction_sets"]
    status, output, _ = command("info")
    assert status == 0
    assert f"{machine['instruction_set']} in use" in output
    assert all(reason in output for reason in machine["backends"].values() if reason)


@pytest.mark.parametrize(("passed", "status", "last"), [(True, 0, "2 of 2"), (False, 1, "1 of 2")])
def test_check_prints_each_check_and_fails_if_any_does(command, monkeypatch, passed, status, last):
    good = Check("poly", "native", "avx2", "cpu", torch.float32, 1e-7, 1e-6, True, "")
    other = replace(good, op="nt_xent", passed=passed, message="weights[0] is off")
    monkeypatch.setattr("tilefuse.check.run_checks", lambda: iter([good, other]))
    got, output, _ = command("check")
    assert got == status
    assert "poly native avx2 cpu float32 1.0e-07 1.0e-06 ok" in " ".join(output.split())
    assert ("nt_xent, native avx2, cpu, float32: weights[0] is off" in output) != passed
    assert output.endswith(f"{last} checks passed.\n")


def test_demo_passes_its_options_on(command, monkeypatch):
    calls = []
    monkeypatch.setattr("tilefuse.demo.run", lambda *arguments: calls.append(arguments))
    assert command("demo")[0] == command("demo --out a.png --seed 3 --scale 0.5")[0] == 0
    assert calls == [(Path("tilefuse-demo.png"), 0, 1.0), (Path("a.png"), 3, 0.5)]


def test_bench_saves_a_run_and_shows_it_again(command):
    line = "bench poly --quick --no-compile --seconds 0.001 --json run.json --markdown first.md"
    status, output, _ = command(line)
    assert status == 0
    assert "torch.compile has no time in poly B=1024 H=512: skipped." in output
    assert command("bench --from run.json --markdown again.md --plot plot.png") == (0, output, "")
    assert Path("again.md").read_bytes() == Path("first.md").read_bytes()
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


def test_bench_fails_where_an_op_is_wrong(command, monkeypatch):
    (case,) = select_cases(only=["poly"], quick=True)
    wrong = replace(case, ours=lambda *arguments: 2 * case.ours(*arguments))
    monkeypatch.setattr("tilefuse.bench.cases.CASES", [wrong])
    status, output, _ = command("bench --quick --no-compile --seconds 0.001")
    assert status == 1
    assert "output 0 differs from ours" in output


def test_bench_lists_its_cases_also_where_the_output_is_ascii():
    line = [sys.executable, "-m", "tilefuse", "bench", "dual_stream:B=64", "--list"]
    run = subprocess.run(line, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, "dual_stream:B=64 8?64?64\n")
