"""Paired one-sided tests of whether one model's accuracies are higher than another's."""

import math

import numpy as np
from scipy import stats

ALPHA = 0.05


def paired_tests(margins: np.ndarray, comparisons: int) -> dict[str, float]:
    """One-sided t and Wilcoxon tests of per-seed accuracy differences. An undefined p-value is NaN."""
    margins = margins.round(9)  # so that equal numbers of correct predictions tie exactly
    t = wilcoxon = math.nan
    if len(margins) > 1 and not margins.any():
        t = wilcoxon = 1.0
    elif len(margins) > 1:
        wilcoxon = stats.wilcoxon(margins, alternative="greater").pvalue
        if np.ptp(margins) > 0:  # with zero variance, t is infinite
            t = stats.ttest_1samp(margins, 0, alternative="greater").pvalue
    return {
        "margin": float(margins.mean()),
        "wins": int((margins > 0).sum()),
        "ties": int((margins == 0).sum()),
        "losses": int((margins < 0).sum()),
        "p_t": float(t),
        "p_wilcoxon": float(wilcoxon),
        "p_t_bonferroni": float(np.minimum(t * comparisons, 1)),
        "p_wilcoxon_bonferroni": float(np.minimum(wilcoxon * comparisons, 1)),
    }


def seeds_for_wilcoxon(comparisons: int) -> int:
    """The fewest seeds at which Wilcoxon's smallest p, 2**-seeds, is below ALPHA / comparisons."""
    return math.floor(math.log2(comparisons / ALPHA)) + 1
