"""Attributions to a table's own columns: a date's or a text's many inputs count as one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from tilefuse.chainzrule.tables.columns import Column, input_indices

_IMPORTANCE_ROWS = 500
_MAX_CELL = 40  # characters of a cell in a reason


def attributions(estimator: Any, X: pd.DataFrame, columns: Sequence[Column]) -> pd.DataFrame:
    """(rows, columns): in the target's units, or in log-odds towards the predicted class or a higher one."""
    rows = estimator._encode(X)
    found = estimator._in_units(estimator._attribute(rows, estimator._importance_readouts(rows)))[..., 0]
    return pd.DataFrame({x.name: found[:, input_indices(X, x)].sum(1) for x in columns})


def importances(estimator: Any, X: pd.DataFrame, columns: Sequence[Column]) -> dict[str, float]:
    """Each column's share of the mean absolute attribution, the largest first."""
    sample = X.sample(min(len(X), _IMPORTANCE_ROWS), random_state=0)
    sizes = attributions(estimator, sample, columns).abs()
    means = (sizes / (sizes.max(axis=None) or 1)).mean()  # scaled, so that no sum overflows
    return (means / (means.sum() or 1)).sort_values(ascending=False, kind="stable").to_dict()


def reasons(found: pd.DataFrame, cells: np.ndarray, count: int) -> pd.DataFrame:
    """Each row's `count` largest attributions, as text like "age = 61 (+1.25)". `cells` matches `found`."""
    values, names = found.to_numpy(), list(found)

    def reason(row: int, column: int) -> str:
        cell = " ".join(cells[row, column].split()) or "(empty)"
        cell = cell if len(cell) <= _MAX_CELL else cell[: _MAX_CELL - 3] + "..."
        value = np.format_float_positional(values[row, column], 3, fractional=False, trim="-", sign=True)
        return f"{names[column]} = {cell} ({value})"

    leading = (-np.abs(values)).argsort(1, kind="stable")[:, :count].T
    return pd.DataFrame({f"reason_{i}": [*map(reason, range(len(x)), x)] for i, x in enumerate(leading, 1)})
