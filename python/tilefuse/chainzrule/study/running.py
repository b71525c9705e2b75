"""The study itself: every model, on every seed's split, at every fraction."""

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
from sklearn.utils.multiclass import check_classification_targets

from tilefuse.chainzrule.columns import Columns, Vectors, as_table
from tilefuse.chainzrule.estimators import as_labels
from tilefuse.chainzrule.study.models import MODELS
from tilefuse.chainzrule.study.report import Study, prepare_folder
from tilefuse.chainzrule.study.splits import split
from tilefuse.chainzrule.study.tuning import Part, tune
from tilefuse.utils.checks import check_choice, check_integer
from tilefuse.utils.devices import find_device
from tilefuse.utils.extras import train_extra

FRACTIONS = (0.05, 0.1, 0.25, 0.5, 1.0)
MOST_SVM_ROWS = 50_000


def study(
    X: Any,
    y: Any,
    *,
    vectors: Vectors = (),
    models: Sequence[str] | None = None,
    seeds: int | Sequence[int] = 6,
    fractions: Sequence[float] = FRACTIONS,
    trials: int = 3,
    device: str | torch.device = "cpu",
    out: str | Path | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Study:
    """Compares classifiers on a raw table. `print` the result for its tables.

    Args:
        X, y, vectors: as for `ChainzRuleClassifier.fit`.
        models: names from `MODELS`; by default all. "chainzrule", or else the first, meets the rest.
        seeds: how many splits, or a seed for each.
        fractions: shares of the rows that are not for the test, each above 0 and at most 1.
        trials: the settings that each model tries, for each seed and fraction.
        device: where the networks train.
        out: a folder for `Study.save`, which is checked before the work starts.
        progress: `progress(done, total)` is called at the start, and after each tuned model.
    """
    names, seeds, fractions = _models(models), _seeds(seeds), _fractions(fractions)
    check_integer("trials", trials, least=1)
    device = find_device(device)
    table, classes = _data(X, y, vectors)
    largest = len(split(classes, seeds[0], fractions[-1]).training)
    if "svm" in names and largest > MOST_SVM_ROWS:
        raise ValueError(
            f"the SVM takes up to {MOST_SVM_ROWS:,} training rows, and here are {largest:,}: "
            "leave it out of models, or use smaller fractions"
        )
    if out is not None:
        prepare_folder(Path(out))

    runs: list[dict[str, Any]] = []
    total = len(seeds) * len(fractions) * len(names)
    progress = progress or (lambda done, total: None)
    progress(0, total)
    for seed, fraction in itertools.product(seeds, fractions):
        training, validation, test = (Part(table.iloc[x], classes[x]) for x in split(classes, seed, fraction))
        for name in names:
            with warnings.catch_warnings():
                # `_data` has warned once. A small fraction would do so again at every fit.
                warnings.filterwarnings("ignore", "column |The number of unique classes")
                fitted = tune(MODELS[name], training, validation, trials, seed, device, vectors)
                scores = {"accuracy": fitted.accuracy(test), "tail_ratio": fitted.tail_ratio(test.table)}
                scores["validation_accuracy"] = fitted.accuracy(validation)
            run = {"model": name, "fraction": fraction, "seed": seed, **scores, "seconds": fitted.seconds}
            sizes = {"rows": len(training.classes) + len(validation.classes), "test_rows": len(test.classes)}
            runs.append(run | sizes | {"settings": fitted.settings})
            progress(len(runs), total)

    result = Study(pd.DataFrame(runs).astype({"tail_ratio": float}), int(trials))
    if out is not None:
        result.save(out)
    return result


def _data(X: Any, y: Any, vectors: Vectors) -> tuple[pd.DataFrame, np.ndarray]:
    table, labels = as_table(X), as_labels(y)
    check_consistent_length(table, labels)
    check_classification_targets(labels)
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if (counts >= 3).sum() < 2:
        raise ValueError("a study needs two classes of 3 rows or more: for training, validation and the test")
    Columns.of(table, vectors)  # only to refuse a bad cell now, and not after minutes
    return table, classes


def _models(models: Sequence[str] | None) -> list[str]:
    names = list(dict.fromkeys(MODELS if models is None else [models] if isinstance(models, str) else models))
    if not names:
        raise ValueError("models must name one model or more")
    for name in names:
        check_choice("a model", name, MODELS)
    with train_extra():  # imported now, or their seconds would count as the first model's
        if "xgboost" in names:
            importlib.import_module("xgboost")
        importlib.import_module("tilefuse.chainzrule.fitting")
    return sorted(names, key=lambda name: name != "chainzrule")


def _seeds(seeds: Any) -> list[int]:
    if not np.iterable(seeds):
        check_integer("seeds", seeds, least=1)
        return list(range(seeds))
    seeds = list(seeds)
    for seed in seeds:
        check_integer("a seed", seed, least=0)
    if not seeds or len(set(seeds)) < len(seeds) or max(seeds) >= 2**32:
        raise ValueError(f"seeds must be a count, or different seeds below 2**32; got {seeds}")
    return [int(seed) for seed in seeds]


def _fractions(fractions: Any) -> list[float]:
    shares = list(fractions) if np.iterable(fractions) else [fractions]
    if not shares or not all(isinstance(x, numbers.Real) and 0 < float(x) <= 1 for x in shares):
        raise ValueError(f"fractions must each be above 0 and at most 1; got {fractions!r}")
    return sorted({float(x) for x in shares})
