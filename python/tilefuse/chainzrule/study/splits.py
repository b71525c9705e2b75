"""Stratified training, validation and test splits, which depend only on the labels and the seed."""

from typing import NamedTuple

import numpy as np

TEST_FRACTION = VALIDATION_FRACTION = 0.2


class Split(NamedTuple):
    training: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def split(classes: np.ndarray, seed: int, fraction: float) -> Split:
    """Returns the row indices of a stratified split.

    For one seed, all fractions have the same test rows, and smaller fractions are subsets of larger ones.
    The validation rows are taken from the fraction. A class with one row is only trained on, a second row
    goes to validation, and a third to the test set.
    """
    order = np.random.default_rng(seed).permutation(len(classes))
    roles = np.full(len(classes), -1)  # -1 unused, 0 training, 1 validation, 2 test
    for label in (labels := np.unique(classes)):
        rows = order[classes[order] == label]
        n_test = _fraction_of(len(rows), TEST_FRACTION) if len(rows) > 2 else 0
        least = 2 if len(labels) > 1 else 7  # regression has one class, and R² needs two validation rows
        used = rows[n_test:][: max(_fraction_of(len(rows) - n_test, fraction), least)]
        roles[rows[:n_test]], roles[used] = 2, 0
        roles[used[1 :: round(1 / VALIDATION_FRACTION)]] = 1
    return Split(*(order[roles[order] == role] for role in range(3)))


def _fraction_of(count: int, fraction: float) -> int:
    return max(round(count * fraction), 1)
