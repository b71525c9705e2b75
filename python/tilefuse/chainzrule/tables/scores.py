"""Metrics of a model and of a constant baseline."""

from typing import Any

import numpy as np
from scipy.stats import binomtest

from tilefuse.chainzrule.tables.target import Target


def baseline_prediction(target: Target, values: np.ndarray) -> float:
    """The mean for regression, otherwise the most frequent class."""
    return float(values.mean() if target.kind == "regression" else np.bincount(values).argmax())


def score(target: Target, true: np.ndarray, predicted: np.ndarray, baseline: float) -> dict[str, Any]:
    correct = int((true == predicted).sum())
    return {
        "rows": len(true),
        "model": _metrics(target.kind, true, predicted),
        "accuracy_interval": None if target.kind == "regression" else _wilson_interval(correct, len(true)),
        "baseline": _metrics(target.kind, true, np.full(len(true), baseline)),
    }


def _wilson_interval(correct: int, rows: int) -> list[float]:
    """The 95% Wilson interval of the accuracy, in percent."""
    return [100 * float(x) for x in binomtest(correct, rows).proportion_ci(method="wilson")]


def _metrics(task: str, true: np.ndarray, predicted: np.ndarray) -> dict[str, float | None]:
    errors = np.abs(predicted - true)
    if task == "regression":
        scale = max(np.abs(true).max(), errors.max()) or 1.0  # so that no square overflows
        mse, variance = np.square(errors / scale).mean(), (true / scale).var()
        r2 = float(1 - mse / variance) if true.min() < true.max() else None
        return {"r2": r2, "rmse": float(np.sqrt(mse) * scale), "mae": float(errors.mean())}
    correct = errors == 0
    metrics: dict[str, float | None] = {
        "accuracy": 100 * float(correct.mean()),
        "balanced_accuracy": 100 * float(np.mean([correct[true == x].mean() for x in np.unique(true)])),
    }
    if task == "ordinal":
        metrics["mae"] = float(errors[true >= 0].mean()) if (true >= 0).any() else None
    return metrics
