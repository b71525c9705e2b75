"""Runs a study: every model, on every seed's split, at every training fraction."""

import dataclasses
import importlib
import itertools
import numbers
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.utils import check_consistent_length
from sklearn.utils.multiclass import check_classification_targets, type_of_target

from tilefuse.chainzrule.columns import Columns, Vectors, as_table
from tilefuse.chainzrule.estimators import as_labels
from tilefuse.chainzrule.scaling import Scale
from tilefuse.chainzrule.study.models import MODELS
from tilefuse.chainzrule.study.report import METRICS, Study, prepare_folder
from tilefuse.chainzrule.study.splits import split
from tilefuse.chainzrule.study.tuning import Subset, tune
from tilefuse.utils.checks import check_choice, check_integer
from tilefuse.utils.devices import find_device
from tilefuse.utils.extras import train_extra

FRACTIONS = (0.05, 0.1, 0.25, 0.5, 1.0)
MAX_SVM_ROWS = 50_000
_MIN_REGRESSION_ROWS = 10  # so that R² has two rows to score


def study(
    X: Any,
    y: Any,
    *,
    task: str = "classification",
    vectors: Vectors = (),
    models: Sequence[str] | None = None,
    seeds: int | Sequence[int] = 6,
    fractions: Sequence[float] = FRACTIONS,
    trials: int = 3,
    device: str | torch.device = "cpu",
    out: str | Path | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Study:
    """Compares models on a raw table, over several splits and training set sizes.

    Each seed holds out a stratified 20% of the rows for testing. Each fraction of the rest is split 80/20
    into training and validation rows. Every model selects its hyperparameters by validation accuracy, or by
    R² for regression, and is then scored once on the test rows.

    Args:
        X: (n_samples, n_features), in any form that `ChainzRuleClassifier.fit` takes.
        y: (n_samples,) class labels, or values.
        task: "classification" or "regression".
        vectors: The column indices of each embedding in `X`, as for `ChainzRuleClassifier.fit`.
        models: Keys of `MODELS`; by default all that suit the task. "chainzrule" is tested against the
            others, or the first model if it is not listed.
        seeds: The number of splits, or the seed of each.
        fractions: The fractions of the non-test rows to use, each in (0, 1].
        trials: The number of hyperparameter settings that each model tries per seed and fraction.
        device: Where the networks train: "cpu", "cuda", "cuda:N" or "auto".
        out: A folder to pass to `Study.save`. It is checked before any training starts.
        progress: Called as `progress(done, total)` at the start and after each tuned model.

    Returns:
        The results. Print them for a table of each fraction.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from tilefuse.chainzrule.study import study
        >>> X, y = load_iris(return_X_y=True)
        >>> result = study(X, y, models=["svm", "chainzrule"], seeds=1, fractions=[0.2], trials=1)
        >>> result.runs[["model", "rows", "test_rows"]]
                model  rows  test_rows
        0  chainzrule    24         30
        1         svm    24         30
    """
    check_choice("task", task, METRICS)
    names, seeds, fractions = _check_models(models, task), _check_seeds(seeds), _check_fractions(fractions)
    check_integer("trials", trials, least=1)
    device = find_device(device)
    table, targets = _check_data(X, y, vectors, task)
    classes, metric = np.zeros(len(targets)) if task == "regression" else targets, METRICS[task]
    largest = len(split(classes, seeds[0], fractions[-1]).training)
    if "svm" in names and largest > MAX_SVM_ROWS:
        raise ValueError(
            f"the SVM takes up to {MAX_SVM_ROWS:,} training rows, and here are {largest:,}: "
            "leave it out of models, or use smaller fractions"
        )
    if out is not None:
        prepare_folder(Path(out))

    runs: list[dict[str, Any]] = []
    total = len(seeds) * len(fractions) * len(names)
    progress = progress or (lambda done, total: None)
    progress(0, total)
    for seed, fraction in itertools.product(seeds, fractions):
        parts, values = split(classes, seed, fraction), targets
        if task == "regression":  # the SVM and ridge need a known scale, and R² does not depend on it
            scale = Scale.fit(targets[parts.training])
            values = dataclasses.replace(scale, deviation=scale.deviation or 1).standardise(targets)
        training, validation, test = (Subset(table.iloc[x], values[x]) for x in parts)
        for name in names:
            with warnings.catch_warnings():
                # `_check_data` has already warned. Small fractions would repeat it at every fit.
                warnings.filterwarnings("ignore", "column |The number of unique classes")
                best = tune(MODELS[name], training, validation, trials, seed, device, vectors)
                scores = {metric: best.score(test), "tail_ratio": best.tail_ratio(test.table)}
                scores[f"validation_{metric}"] = best.score(validation)
            run = {"model": name, "fraction": fraction, "seed": seed, **scores, "seconds": best.seconds}
            sizes = {"rows": len(training.table) + len(validation.table), "test_rows": len(test.table)}
            runs.append(run | sizes | {"settings": best.settings})
            progress(len(runs), total)

    result = Study(pd.DataFrame(runs).astype({"tail_ratio": float}), int(trials))
    if out is not None:
        result.save(out)
    return result


def _check_data(X: Any, y: Any, vectors: Vectors, task: str) -> tuple[pd.DataFrame, np.ndarray]:
    table, labels = as_table(X), as_labels(y)
    check_consistent_length(table, labels)
    Columns.fit(table, vectors)  # result unused: it raises on a bad cell before any training
    if task == "regression":
        if len(labels) < _MIN_REGRESSION_ROWS or len(np.unique(labels)) < 2:
            raise ValueError(f"a study needs {_MIN_REGRESSION_ROWS} rows or more, and a target that varies")
        return table, labels.astype(np.float64)
    if type_of_target(labels) == "continuous":
        raise ValueError('y is continuous: give task="regression"')
    check_classification_targets(labels)
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if (counts >= 3).sum() < 2:
        raise ValueError("a study needs two classes of 3 rows or more: for training, validation and the test")
    return table, classes


def _check_models(models: Sequence[str] | None, task: str) -> list[str]:
    suited = [name for name, model in MODELS.items() if model.factory(task)]
    names = list(dict.fromkeys(suited if models is None else [models] if isinstance(models, str) else models))
    if not names:
        raise ValueError("models must name one model or more")
    for name in names:
        check_choice("a model", name, suited)
    with train_extra():  # import now, so that import time is not counted in the first model's fit time
        if "xgboost" in names:
            importlib.import_module("xgboost")
        importlib.import_module("tilefuse.chainzrule.fitting")
    return sorted(names, key=lambda name: name != "chainzrule")


def _check_seeds(seeds: Any) -> list[int]:
    if not np.iterable(seeds):
        check_integer("seeds", seeds, least=1)
        return list(range(seeds))
    seeds = list(seeds)
    for seed in seeds:
        check_integer("a seed", seed, least=0)
    if not seeds or len(set(seeds)) < len(seeds) or max(seeds) >= 2**32:
        raise ValueError(f"seeds must be a count, or different seeds below 2**32; got {seeds}")
    return [int(seed) for seed in seeds]


def _check_fractions(fractions: Any) -> list[float]:
    values = list(fractions) if np.iterable(fractions) else [fractions]
    if not values or not all(isinstance(x, numbers.Real) and 0 < float(x) <= 1 for x in values):
        raise ValueError(f"fractions must each be above 0 and at most 1; got {fractions!r}")
    return sorted({float(x) for x in values})
