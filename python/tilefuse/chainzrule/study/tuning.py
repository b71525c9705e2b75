"""Hyperparameter selection for one model. It never sees the test rows."""

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression, Ridge

from tilefuse.chainzrule.base import NetworkEstimator
from tilefuse.chainzrule.columns import Columns, Vectors
from tilefuse.chainzrule.study.models import Model


class Subset(NamedTuple):
    table: pd.DataFrame
    targets: np.ndarray  # class indices, or floats for regression

    @property
    def task(self) -> str:
        return "regression" if self.targets.dtype.kind == "f" else "classification"


@dataclass(frozen=True)
class Trial:
    """One fitted candidate. `columns` encodes the inputs, or is None for a network, which encodes its own."""

    estimator: Any
    columns: Columns | None
    settings: dict[str, Any]
    seconds: float

    def score(self, subset: Subset) -> float:
        """The accuracy or R², in percent."""
        rows = subset.table if self.columns is None else self.columns.encode(subset.table)
        return 100 * float(self.estimator.score(rows, subset.targets))

    def tail_ratio(self, table: pd.DataFrame) -> float | None:
        if isinstance(self.estimator, NetworkEstimator):
            return self.estimator.tail_ratio(table)
        return 1.0 if isinstance(self.estimator, LogisticRegression | Ridge) else None  # constant Jacobian


def tune(
    model: Model,
    training: Subset,
    validation: Subset,
    trials: int,
    seed: int,
    device: Any,
    vectors: Vectors = (),
) -> Trial:
    """Returns the first trial with the best validation score. A trial that diverges is not replaced."""
    candidates, failure = [], None
    for settings in model.settings(trials, seed):
        try:
            candidates.append(_fit(model, settings, training, validation, seed, device, vectors))
        except FloatingPointError as error:
            failure = error
    if not candidates:
        raise FloatingPointError(f"every trial of {model.title} diverged; the last: {failure}")
    return max(candidates, key=lambda trial: trial.score(validation))


def _fit(
    model: Model,
    settings: dict[str, Any],
    training: Subset,
    validation: Subset,
    seed: int,
    device: Any,
    vectors: Vectors,
) -> Trial:
    estimator, columns = model.factory(training.task)(**settings, random_state=seed), None
    start = time.perf_counter()
    if isinstance(estimator, NetworkEstimator):
        estimator.set_params(device=device)
        estimator.fit(*training, X_val=validation.table, y_val=validation.targets, vectors=vectors)
    else:
        columns, stopping = Columns.fit(training.table, vectors), {}
        if getattr(estimator, "early_stopping_rounds", None):
            stopping = {
                "eval_set": [(columns.encode(validation.table), validation.targets)],
                "verbose": False,
            }
        estimator.fit(columns.encode(training.table), training.targets, **stopping)
    return Trial(estimator, columns, settings, time.perf_counter() - start)
