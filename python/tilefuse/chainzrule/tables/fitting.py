"""Creates a dataset's estimator, scores it on held-out rows and refits it on all rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from tilefuse import chainzrule
from tilefuse.chainzrule.columns import Vectors
from tilefuse.chainzrule.tables.scores import baseline_prediction, score
from tilefuse.chainzrule.tables.target import Target

_ESTIMATORS = {
    "classification": "ChainzRuleClassifier",
    "regression": "ChainzRuleRegressor",
    "ordinal": "ChainzRuleOrdinalClassifier",
}


def new_estimator(task: str, holdout: float, **parameters: Any) -> Any:
    """Creates the estimator for `task`, and validates its parameters before any slow work."""
    if not 0 <= holdout <= 0.5:
        raise ValueError(f"--holdout must be from 0 to 0.5; got {holdout}")
    estimator = getattr(chainzrule, _ESTIMATORS[task])(**parameters)
    estimator._check_parameters()
    return estimator


def holdout_mask(target: Target, values: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """A stratified (rows,) mask of `fraction` of the rows. Each class keeps at least one training row."""
    classes = np.zeros(len(values)) if target.kind == "regression" else values
    order = np.random.default_rng(seed).permutation(len(values))
    order = order[classes[order].argsort(kind="stable")]
    taken = np.diff(np.floor(np.arange(len(values) + 1) * fraction + 1e-9)) > 0
    first_of_class = np.diff(classes[order], prepend=-1) != 0
    return (taken & ~first_of_class)[order.argsort()]


def fit_and_score(
    estimator: Any,
    target: Target,
    X: pd.DataFrame,
    y: np.ndarray,
    vectors: Vectors,
    is_test: np.ndarray,
    on_stage: Callable[[str], None],
) -> dict[str, Any] | None:
    """Fits without the `is_test` rows and scores on them, then refits `estimator` on all rows."""
    scores = None
    if is_test.any():
        on_stage(f"Fitting to {(~is_test).sum():,} rows, to score on the other {is_test.sum():,}")
        estimator.fit(X[~is_test], y[~is_test], vectors=vectors)
        scores = score(
            target, y[is_test], estimator.predict(X[is_test]), baseline_prediction(target, y[~is_test])
        )
        scores["tau"] = estimator.tail_ratio(X[is_test])
    on_stage(f"Fitting to all {len(y):,} rows")
    estimator.fit(X, y, vectors=vectors)
    return scores
