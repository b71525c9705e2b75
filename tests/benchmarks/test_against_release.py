import math
import sys

import pytest

from benchmarks import against_release


class Clock:
    """A version whose steps take a fixed time."""

    def __init__(self, seconds, turns):
        self.seconds, self.turns = seconds, turns

    def time(self, case, count):
        self.turns.append(self.seconds)
        return self.seconds


def test_the_versions_take_turns_and_the_ratio_is_old_over_new():
    turns = []
    row = against_release.compare([Clock(3, turns), Clock(2, turns)], "mae", seconds=0)
    assert row == ["`mae`, tiny", "3,000", "2,000", "1.50×", "1.50 to 1.50"]
    assert turns[2 * against_release.WARM_UP_STEPS :][:4] == [3, 2, 2, 3]


def test_a_case_takes_a_step():
    assert math.isfinite(next(against_release.steps_of("dinov2")))


def test_a_baseline_with_no_tilefuse_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["against_release", "--baseline", str(tmp_path)])
    with pytest.raises(SystemExit):
        against_release.main()
    assert "has no package tilefuse" in capsys.readouterr().err
