import sys

import pytest


@pytest.fixture(autouse=True)
def no_work(monkeypatch):
    for work in ("tilefuse.bench.run_cases", "tilefuse.demo.run"):
        monkeypatch.setattr(work, lambda *_, **__: pytest.fail("the work began"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("nonsense", "nonsense"),
        ("bench --fast", "--fast"),
        ("bench ntxent", "the ops are nt_xent"),
        ("bench nt_xent:B=7", "B=256 D=128"),
        ("bench --device tpu", "cpu, cuda or cuda:N"),
        ("bench --device cuda:99", "CUDA devices"),
        ("bench --threads 0", "--threads"),
        ("bench --threads 100000", "logical CPUs"),
        ("bench --seconds nan", "--seconds"),
        ("bench --json missing/run.json", "--json: cannot write"),
        ("bench --json run.json --markdown .", "--markdown: cannot write"),
        ("bench --plot plot.txt", "--plot must end in"),
        ("bench --json kept.txt --markdown ./kept.txt", "would overwrite"),
        ("bench --from kept.txt --markdown kept.txt", "would overwrite"),
        ("bench --from kept.txt", "not a benchmark report"),
        ("bench --from missing.json", "missing.json"),
        ("bench --from kept.txt poly", "whole saved run"),
        ("bench --quick train", "straight after bench"),
        ("bench train byol", "'simclr', 'dino'"),
        ("bench train --precision fp16", "--precision"),
        ("bench train --device cuda:99", "CUDA devices"),
        ("bench train --rounds 0", "--rounds"),
        ("bench train --seconds 0", "--seconds"),
        ("bench train --data kept.txt --json run.json", "not a folder"),
        ("bench train --data . --json kept.txt", "no .jpg"),
        ("bench train --json kept.txt --markdown kept.txt", "would overwrite"),
        ("demo --scale 0", "--scale"),
        ("demo --scale inf", "--scale"),
        ("demo --seed -1", "--seed"),
        ("demo --out kept.txt/demo.png", "--out: cannot write"),
        ("demo --out demo", "--out must end in"),
    ],
)
def test_a_bad_option_gets_one_line_and_harms_no_file(command, tmp_path, line, cause):
    (tmp_path / "kept.txt").write_text("kept")
    status, output, errors = command(line)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert cause in errors
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"kept.txt": "kept"}


@pytest.mark.parametrize(
    ("module", "line"),
    [
        ("typer", "info"),
        ("sklearn", "demo"),
        ("matplotlib", "bench --plot plot.png"),
        ("timm", "bench train"),
    ],
)
def test_a_missing_extra_is_named(command, monkeypatch, module, line):
    monkeypatch.setitem(sys.modules, module, None)
    message = f"tilefuse: {module} is missing; install the train extra: pip install 'tilefuse[train]'\n"
    assert command(line) == (2, "", message)


def test_a_missing_extra_that_is_imported_late_is_named_too(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    monkeypatch.setattr("tilefuse.demo.run", lambda *_: __import__("timm"))
    message = "tilefuse: timm is missing; install the train extra: pip install 'tilefuse[train]'\n"
    assert command("demo") == (2, "", message)
