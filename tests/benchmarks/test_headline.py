from dataclasses import replace

import pytest

from benchmarks import headline
from tilefuse.bench import Measurement, Result, report
from tilefuse.bench.reports import results_of
from tilefuse.opinfo.core import Target


def result(op, case, *peer_seconds):
    peers = [Measurement(f"peer {i}", seconds=seconds) for i, seconds in enumerate(peer_seconds)]
    return Result(op, case, "cpu", "float32", Measurement("tilefuse", seconds=1), peers, Target(ratio=1))


RESULTS = [
    *(result(op, "good", 9) for op in headline.SHOWN),
    *(result(op, "poor", 30, 2) for op in headline.SHOWN),
    result("nt_xent", "alone"),
    result("ema_update_", "level", 1),
]


def test_each_op_is_shown_at_its_lowest_ratio_with_the_range_of_all_ratios():
    shown = results_of(headline.headline(report(RESULTS)))
    assert [(x.op, x.case, x.ratio, x.target) for x in shown] == [
        (op, "poor", 2, None) for op in headline.SHOWN
    ]
    assert "All 13 cases of the run: 1.00× to 9.00×, median 2.00×." in headline.note(report(RESULTS))


def test_a_run_that_lacks_an_op_or_a_peer_is_refused():
    with pytest.raises(ValueError, match="no case of clip_loss"):
        headline.headline(report([x for x in RESULTS if x.op != "clip_loss"]))
    skipped = replace(RESULTS[0], peers=[*RESULTS[0].peers, Measurement("torch.compile", absence="skipped")])
    with pytest.raises(ValueError, match=r"nt_xent good has no time for torch\.compile"):
        headline.headline(report([skipped, *RESULTS[1:]]))
