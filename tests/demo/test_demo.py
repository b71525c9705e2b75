import math

import pytest
import torch
from PIL import Image
from rich.progress import Progress

from tilefuse import bench, demo
from tilefuse.demo.experiment import Comparison, Context


def test_a_tiny_demo_prints_its_results_and_saves_its_picture(tmp_path, capsys, monkeypatch):
    ours, peer = bench.Measurement("tilefuse", seconds=0.002), bench.Measurement("eager", seconds=0.007)
    timed = [bench.Result("some_op", "B=8", "cpu", "float32", ours, [peer])]
    monkeypatch.setattr(bench, "quick_results", lambda: timed)  # the benchmarks have tests of their own
    out = tmp_path / "demo.png"
    outcomes = demo.run(out, seed=0, scale=0.002)

    printed = capsys.readouterr().out
    assert len(outcomes) == 4
    for comparison in (comparison for outcome in outcomes for comparison in outcome.comparisons):
        for value in comparison.values.values():
            assert 0 < value < math.inf
            assert comparison.form.format(value) in printed
    for words in ("held-out", "some_op", "2.00 ms", "7.00 ms", "3.5×", str(out)):
        assert words in printed
    with Image.open(out) as picture:
        assert len(picture.getcolors(1 << 24)) > 10_000  # only the photographs have so many


def test_a_seed_repeats_its_scores():
    def scores(seed):
        torch.manual_seed(0)
        return demo.simclr.run(Context(seed, 0.002, "validation", Progress(disable=True))).comparisons

    assert scores(1) == scores(1) != scores(2)


@pytest.mark.parametrize("scale", [0, -1, math.nan, math.inf])
def test_a_wrong_scale_is_an_error(tmp_path, scale):
    with pytest.raises(ValueError, match="scale must be a positive number"):
        demo.run(tmp_path / "demo.png", 0, scale)


def test_a_difference_too_small_to_print_is_a_tie():
    values = {"a": 1.02, "b": 1.01, "c": 2.0}
    assert Comparison("error", values, "{:.1f}", higher_is_better=False).best() == {"a", "b"}
    assert Comparison("accuracy", values, "{:.1f}", higher_is_better=True).best() == {"c"}
