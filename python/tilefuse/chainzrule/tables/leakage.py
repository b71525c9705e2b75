"""Warns of a column that predicts the target by itself, which is often one that was filled in afterwards."""

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from tilefuse.chainzrule.scaling import Scale
from tilefuse.chainzrule.tables.columns import input_indices
from tilefuse.chainzrule.tables.dataset import Dataset
from tilefuse.chainzrule.tables.table import format_list, quoted

_MIN_ROWS, _MAX_ROWS, _MAX_COLUMNS = 40, 2000, 2000
_MAX_ERROR = 0.02  # as a fraction of the constant baseline's


def note_leaks(data: Dataset, X: pd.DataFrame, y: np.ndarray) -> None:
    """Fits a decision tree to each column on half of the rows, and scores it on the others."""
    if len(y) < _MIN_ROWS or not 1 < len(data.used) <= _MAX_COLUMNS:
        return
    sample = np.random.default_rng(0).permutation(len(y))[:_MAX_ROWS]
    X, y, half = X.iloc[sample], y[sample], len(sample) // 2
    is_regression = data.target.kind == "regression"
    if is_regression:
        y = Scale.fit(y).standardise(y)
    baseline = y[half:].var() if is_regression else 1 - np.bincount(y[half:]).max() / len(y[half:])
    leaks = []
    for column in (x for x in data.used if x.kind != "text"):
        values = X.iloc[:, input_indices(X, column)[0]]
        ranks = (values.cat.codes if column.kind == "category" else values.rank()).to_numpy(float)[:, None]
        tree = (DecisionTreeRegressor if is_regression else DecisionTreeClassifier)(random_state=0)
        errors = tree.fit(ranks[:half], y[:half]).predict(ranks[half:]) - y[half:]
        if np.mean(errors**2 if is_regression else errors != 0) < _MAX_ERROR * baseline:
            leaks.append(quoted(column.name))
    if leaks:
        data.table.note(
            f"{format_list(leaks)} alone predict{'s' * (len(leaks) == 1)} {quoted(data.target.name)} almost "
            "perfectly. If it is not known before the target is, give it to --ignore."
        )
