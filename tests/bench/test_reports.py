import json
from dataclasses import replace

import pytest

from tilefuse.bench import Measurement, Result, load_report, markdown, report
from tilefuse.bench.allocator import KEPT
from tilefuse.bench.plot import save_plot
from tilefuse.bench.reports import caption, results_of
from tilefuse.opinfo.core import MIB, Target

RESULT = Result(
    "op",
    "B=8",
    "cpu",
    "float32",
    Measurement("tilefuse", seconds=0.002, spread=0.04, rounds=7, peak_bytes=3 * MIB),
    [
        Measurement("eager", seconds=0.008, peak_bytes=40 * MIB),
        Measurement("flash", seconds=0.005),
        Measurement("algebra", seconds=0.006),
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


def test_the_ratio_is_to_the_fastest_peer():
    assert RESULT.ratios == pytest.approx({"eager": 4, "flash": 2.5, "algebra": 3})
    assert (RESULT.fastest_peer.name, RESULT.ratio, RESULT.ceiling_share) == ("flash", 2.5, 0.5)


@pytest.mark.parametrize(
    ("changes", "met"),
    [
        ({"target": None}, None),
        ({"target": Target(ratio=2.5)}, True),
        ({"target": Target(ratio=2.6)}, False),
        ({"target": Target(ratio=2), "peers": []}, None),
        ({"target": Target(ratio=2, eager_ratio=4)}, True),
        ({"target": Target(ratio=2, eager_ratio=4.1)}, False),
        ({"target": Target(ceiling_share=0.4)}, True),
        ({"target": Target(ceiling_share=0.8)}, False),
        ({"target": Target(peak_bytes=4 * MIB)}, True),
        ({"target": Target(ratio=2, peak_bytes=2 * MIB)}, False),
        ({"target": Target(peak_bytes=MIB), "ours": Measurement("tilefuse", seconds=1)}, None),
        ({"target": Target(memory_share=0.08)}, True),
        ({"target": Target(memory_share=0.07)}, False),
        ({"target": Target(memory_share=0.5), "peers": RESULT.peers[1:]}, None),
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
        "| algebra | 6.00 ms |  | 3.00× | not measured |  |",
        "torch.compile has no time in op B=8: skipped.",
        "tilefuse has no time in op B=9: out of memory.",
    ]:
        assert line in lines


def test_the_plot_takes_results_with_figures_missing(tmp_path):
    save_plot(report([RESULT, FAILED, replace(RESULT, peers=[])]), tmp_path / "plot.svg")
    drawn = (tmp_path / "plot.svg").read_text(encoding="utf-8")
    assert all(label in drawn for label in ("2.50× flash", "failed", "no peer", "40 MiB", "target"))


def test_a_peer_counts_whatever_in_ratio_says():
    peers = [Measurement("algebra", False, 0.003), Measurement("eager", in_ratio=True, seconds=0.008)]
    assert replace(RESULT, peers=peers).ratio == 1.5


def test_a_report_of_the_first_release_loads_with_every_peer_counted(tmp_path):
    def entry(name, seconds, in_ratio=True):
        unset = {"spread": None, "rounds": 7, "peak_bytes": None, "absence": None, "disagrees": False}
        return {"name": name, "in_ratio": in_ratio, "seconds": seconds, **unset}

    result = {
        "op": "dual_stream",
        "case": "B=128",
        "device": "cpu",
        "dtype": "float32",
        "ours": entry("tilefuse", 0.5),
        "peers": [entry("eager", 16), entry("QR form", 2, in_ratio=False)],
        "target": {"ratio": 30, "ceiling_share": None, "peak_bytes": None, "scratch_bytes": None},
        "output_bytes": 0,
        "work": 1,
        "work_unit": "FLOP",
        "ceiling": None,
        "ceiling_share": None,
        "ratio": 32,
        "ratios": {"eager": 32, "QR form": 4},
        "absent_peers": [],
        "met": True,
    }
    (tmp_path / "old.json").write_text(json.dumps(report([]) | {"results": [result]}))
    loaded = load_report(tmp_path / "old.json")
    assert [(x.ratio, x.met) for x in results_of(loaded)] == [(4, False)]
    assert "PyTorch's default allocator" in caption(loaded)


def test_the_caption_says_that_peers_kept_their_pages():
    assert ", peers keep their pages, float32," in caption(report([replace(RESULT, allocator=KEPT), FAILED]))


def test_a_gpu_report_has_the_loops_time_and_the_kernels_each_with_its_ratio():
    def timed(name, loop, kernels, timer="CUDA graph", peak=8 * MIB):
        return Measurement(name, seconds=loop, kernel_seconds=kernels, kernel_timer=timer, peak_bytes=peak)

    peers = [timed("eager", 0.004, 0.003, "profiler"), timed("torch.compile", 0.006, 0.0005)]
    ours, target = timed("tilefuse", 0.002, 0.001, peak=MIB), Target(ratio=1.2, memory_share=0.25)
    run = report([Result("op", "B=8 TF32", "cuda", "float32", ours, peers, target, tf32=True)])
    run["machine"]["gpus"] = ["H100"]
    assert (run["results"][0]["ratio"], run["results"][0]["kernel_ratio"]) == (2, 0.5)
    text = markdown(json.loads(json.dumps(run)))
    assert "| case | time | fastest peer | ratio | kernels | their ratio | target |" in text
    assert "| 2.00× | 1.00 ms | 0.500× | 1.2×, 25% of the leanest peer's memory (12%): met |" in text
    assert "| eager | 4.00 ms |  | 2.00× | 3.00 ms* | 3.00× | 8.0 MiB |" in text
    assert ", TF32, " in caption(run)
