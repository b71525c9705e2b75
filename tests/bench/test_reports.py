import json
from dataclasses import replace

import pytest

from tilefuse.bench import Measurement, Result, load_report, markdown, report
from tilefuse.bench.case import MIB, Target
from tilefuse.bench.plot import save_plot
from tilefuse.bench.reports import results_of

RESULT = Result(
    "op",
    "B=8",
    "cpu",
    "float32",
    Measurement("tilefuse", seconds=0.002, spread=0.04, rounds=7, peak_bytes=3 * MIB),
    [
        Measurement("eager", seconds=0.008, peak_bytes=40 * MIB),
        Measurement("flash", seconds=0.005),
        Measurement("algebra", in_ratio=False, seconds=0.003),
        Measurement("torch.compile", absence="skipped"),
    ],
    Target(ratio=2),
    output_bytes=MIB,
    work=10**8,
    ceiling=1e11,
)
FAILED = Result(
    "op", "B=9", "cpu", "float32", Measurement("tilefuse", absence="out of memory"), [], Target(2)
)


def test_the_ratio_is_to_the_fastest_peer_that_counts():
    assert RESULT.ratios == pytest.approx({"eager": 4, "flash": 2.5, "algebra": 1.5})
    assert (RESULT.fastest_peer.name, RESULT.ratio, RESULT.ceiling_share) == ("flash", 2.5, 0.5)


@pytest.mark.parametrize(
    ("changes", "met"),
    [
        ({"target": None}, None),
        ({"target": Target(ratio=2.5)}, True),
        ({"target": Target(ratio=2.6)}, False),
        ({"target": Target(ratio=2), "peers": []}, None),
        ({"target": Target(ceiling_share=0.4)}, True),
        ({"target": Target(ceiling_share=0.8)}, False),
        ({"target": Target(peak_bytes=4 * MIB)}, True),
        ({"target": Target(ratio=2, peak_bytes=2 * MIB)}, False),
        ({"target": Target(peak_bytes=MIB), "ours": Measurement("tilefuse", seconds=1)}, None),
        ({"ours": FAILED.ours}, False),
    ],
)
def test_a_target_is_met_only_by_measured_figures(changes, met):
    assert replace(RESULT, **changes).met is met


def test_a_report_survives_strict_json(tmp_path):
    path = tmp_path / "run.json"
    path.write_text(json.dumps(report([RESULT, FAILED]), allow_nan=False))
    assert results_of(load_report(path)) == [RESULT, FAILED]
    assert [(x["ratio"], x["met"]) for x in load_report(path)["results"]] == [(2.5, True), (None, False)]


@pytest.mark.parametrize(
    "text", ["", "[]", "{}", '{"machine": {}, "results": []}', '{"results": [{"op": 1}]}']
)
def test_another_file_is_not_a_report(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(ValueError, match=r"other\.json is not a benchmark report"):
        load_report(tmp_path / "other.json")


def test_markdown_shows_the_figures_and_what_did_not_run():
    lines = markdown(report([RESULT, FAILED])).splitlines()
    for line in [
        "| op B=8 | 2.00 ms | flash, 5.00 ms | 2.50× | 2×: met without torch.compile | 50% of 100 GFLOP/s |",
        "| op B=9 | not run |  |  | 2×: missed | not measured |",
        "| tilefuse | 2.00 ms | 2% |  | 3.0 MiB | 1.0 MiB |",
        "| (algebra) | 3.00 ms |  | 1.50× | not measured |  |",
        "torch.compile has no time in op B=8: skipped.",
        "tilefuse has no time in op B=9: out of memory.",
    ]:
        assert line in lines


def test_the_plot_takes_results_with_figures_missing(tmp_path):
    save_plot(report([RESULT, FAILED, replace(RESULT, peers=[])]), tmp_path / "plot.svg")
    drawn = (tmp_path / "plot.svg").read_text(encoding="utf-8")
    assert all(label in drawn for label in ("2.50× flash", "failed", "no peer", "40 MiB", "target"))
