import pytest
from scipy import stats

from benchmarks.replication import figures


def test_the_interval_matches_a_paired_t_test():
    ours, theirs = [47.0, 45.5, 46.0], [46.0, 45.75, 44.0]
    gain = figures.paired_difference(figures.summary(ours), figures.summary(theirs))
    ends = gain["mean"] - gain["half_interval"], gain["mean"] + gain["half_interval"]
    assert ends == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval(), abs=1e-3)
    assert figures.interval_cell(gain) == "+0.92 (−1.88 to +3.72)"


def test_one_seed_has_no_spread():
    one = figures.summary([46.0])
    assert figures.cell(one) == "46.00"
    assert figures.interval_cell(figures.paired_difference(one, figures.summary([47.0]))) == "−1.00"
