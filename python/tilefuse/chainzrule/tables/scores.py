"""Metrics of a model and of a constant baseline."""

from typing import Any

import numpy as np
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from tilefuse.chainzrule.tables.target import Target

_MAX_CONFUSION_CLASSES = 100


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


def add_probability_scores(
    scores: dict[str, Any], true: np.ndarray, probabilities: np.ndarray, training: np.ndarray
) -> None:
    """Adds AUC, log loss and the confusion matrix. The baseline gives the classes' shares in `training`."""
    count, present = probabilities.shape[1], np.unique(true)
    shares = np.tile(np.bincount(training, minlength=count) / len(training), (len(true), 1))
    for name, found in {"model": probabilities, "baseline": shares}.items():
        areas = [roc_auc_score(true == x, found[:, x]) for x in present if len(present) > 1]
        scores[name]["auc"] = float(np.mean(areas)) if areas else None
        likelihoods = found[np.arange(len(true)), true].clip(np.finfo(float).eps)
        scores[name]["log_loss"] = float(-np.log(likelihoods).mean())
    pairs = np.bincount(true * count + probabilities.argmax(1), minlength=count**2)
    scores["confusion"] = pairs.reshape(count, count).tolist() if count <= _MAX_CONFUSION_CLASSES else None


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
