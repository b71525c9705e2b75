"""Chooses the rows to score on: at random, by whole groups, or the latest. Each gives a (rows,) mask."""

import numpy as np
import pandas as pd

from tilefuse.chainzrule.tables.categories import category_keys
from tilefuse.chainzrule.tables.dataset import Dataset
from tilefuse.chainzrule.tables.dates import read_dates
from tilefuse.chainzrule.tables.kinds import numeric_kind
from tilefuse.chainzrule.tables.numbers import read_numbers
from tilefuse.chainzrule.tables.table import quoted


def holdout_mask(data: Dataset, values: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    if not 0 <= fraction <= 0.5:
        raise ValueError(f"--holdout must be from 0 to 0.5; got {fraction}")
    if {"--group", "--time"} <= data.roles.keys():
        raise ValueError("rows are held out by --group or by --time; give one of them")
    classes = np.zeros(len(values)) if data.target.kind == "regression" else values
    option = next((x for x in ("--group", "--time") if x in data.roles), None)
    if option is None or not fraction:
        return _stratified(classes, fraction, seed)
    position = data.roles[option]
    name = quoted(data.table.names[position])
    if option == "--time":
        ranks = _times(data, position)
    else:
        codes, groups = pd.factorize(category_keys(data.table.cells[:, position]))
        ranks = np.random.default_rng(seed).permutation(len(groups))[codes]
    distinct, counts = np.unique(ranks, return_counts=True)
    if len(distinct) < 2:
        raise ValueError(f"{option}: {name} is always the same, so it cannot split the rows")
    # Rows of one rank stay together, so cut between the two ranks that come nearest to the fraction.
    is_test = ranks > distinct[np.abs(counts.cumsum()[:-1] / len(ranks) - (1 - fraction)).argmin()]
    if len(np.unique(values[~is_test])) < 2:
        raise ValueError(f"{option}: the rows that {name} leaves for training all have the same target")
    return is_test


def _stratified(classes: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Each class keeps at least one training row."""
    order = np.random.default_rng(seed).permutation(len(classes))
    order = order[classes[order].argsort(kind="stable")]
    taken = np.diff(np.floor(np.arange(len(classes) + 1) * fraction + 1e-9)) > 0
    first_of_class = np.diff(classes[order], prepend=-1) != 0
    return (taken & ~first_of_class)[order.argsort()]


def _times(data: Dataset, position: int) -> np.ndarray:
    table, hint = data.table, "--time needs a date or a number in every row"
    cells = table.cells[:, position]
    is_date = numeric_kind(cells) == "date"
    times = read_dates(table, position, hint) if is_date else read_numbers(table, position, hint)[0]
    if (missing := np.isnan(times)).any():
        raise table.cell_error(position, cells[missing.argmax()], f"is missing; {hint}")
    return times
