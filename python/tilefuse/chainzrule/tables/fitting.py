"""Creates a dataset's estimator, scores it on held-out rows and refits it on all rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from tilefuse import chainzrule
from tilefuse.chainzrule.tables.columns import embedding_columns
from tilefuse.chainzrule.tables.dataset import Dataset
from tilefuse.chainzrule.tables.numbers import read_numbers
from tilefuse.chainzrule.tables.scores import add_probability_scores, baseline_prediction, score
from tilefuse.chainzrule.tables.target import Target
from tilefuse.utils.checks import check_choice

_ESTIMATORS = {
    "classification": "ChainzRuleClassifier",
    "regression": "ChainzRuleRegressor",
    "ordinal": "ChainzRuleOrdinalClassifier",
}


def new_estimator(target: Target, **parameters: Any) -> Any:
    """Creates the estimator for `target`, and validates its parameters before any slow work."""
    if (weights := parameters.pop("class_weight", None)) is not None:
        if target.kind == "regression":
            raise ValueError(f"--class-weight needs classes, and {target.name!r} holds measurements")
        if isinstance(weights, dict):  # the estimator knows the classes by their indices
            for name in weights:
                check_choice("a class of class_weight", str(name), target.classes)
            weights = {list(target.classes).index(str(name)): x for name, x in weights.items()}
        else:
            check_choice("--class-weight", weights, ["balanced"])
        parameters["class_weight"] = weights
    estimator = getattr(chainzrule, _ESTIMATORS[target.kind])(**parameters)
    estimator._check_parameters()
    return estimator


def fit_and_score(
    estimator: Any, data: Dataset, X: pd.DataFrame, is_test: np.ndarray, on_stage: Callable[[str], None]
) -> dict[str, Any] | None:
    """Fits without the `is_test` rows and scores on them, then refits `estimator` on all rows."""
    target, y, weights = data.target, data.targets(), _sample_weights(data)
    vectors, scores = embedding_columns(X, data.columns), None
    if is_test.any():
        on_stage(f"Fitting to {(~is_test).sum():,} rows, to score on the other {is_test.sum():,}")
        estimator.fit(
            X[~is_test], y[~is_test], None if weights is None else weights[~is_test], vectors=vectors
        )
        X_test, y_test = X[is_test], y[is_test]
        scores = score(target, y_test, estimator.predict(X_test), baseline_prediction(target, y[~is_test]))
        scores["tau"] = estimator.tail_ratio(X_test)
        if target.kind != "regression":
            probabilities = np.zeros((len(y_test), len(target.classes)))  # training may have lacked a class
            probabilities[:, estimator.classes_] = estimator.predict_proba(X_test)
            add_probability_scores(scores, y_test, probabilities, y[~is_test])
    on_stage(f"Fitting to all {len(y):,} rows")
    estimator.fit(X, y, weights, vectors=vectors)
    return scores


def _sample_weights(data: Dataset) -> np.ndarray | None:
    if (position := data.roles.get("--weight")) is None:
        return None
    hint = "--weight needs a number of 0 or more in every row"
    weights, _ = read_numbers(data.table, position, hint)
    if (bad := ~(weights >= 0)).any():
        raise data.table.cell_error(
            position, data.table.cells[bad.argmax(), position], f"is no weight; {hint}"
        )
    if data.target.kind != "regression":
        totals = np.bincount(data.targets(), weights)
        if not totals.all():
            raise ValueError(
                f"--weight is 0 in every row of the class {data.target.classes[int(totals.argmin())]!r}"
            )
    return weights
