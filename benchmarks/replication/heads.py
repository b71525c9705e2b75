"""Heads on frozen features. Each family selects one hyperparameter on the dev set, never the test set."""

import argparse
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.replication import figures
from benchmarks.replication.command import log, positive
from tilefuse.chainzrule import ChainzRuleClassifier
from tilefuse.chainzrule.base import DREG_STRENGTH, PAPER
from tilefuse.chainzrule.baselines import MLPClassifier

OURS = "ChainzRule"
STRENGTHS = (DREG_STRENGTH, 10**-1.5, 10**-0.5)

Split = tuple[np.ndarray, np.ndarray]


class Family(NamedTuple):
    estimator: type
    setting: str
    candidates: Sequence[float]


CLASSIFIERS = {
    OURS: Family(ChainzRuleClassifier, "dreg", STRENGTHS),
    "ChainzRule, the paper's λ": Family(ChainzRuleClassifier, "dreg", [DREG_STRENGTH]),
    "ChainzRule, no DREG": Family(ChainzRuleClassifier, "dreg", [0.0]),
    "MLP": Family(MLPClassifier, "dropout", [0.0]),
    "MLP with dropout": Family(MLPClassifier, "dropout", (0.2, 0.4, 0.6)),
    "logistic regression": Family(LogisticRegression, "C", (1e-3, 1e-2, 1e-1)),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-epochs", type=positive(int), default=200, help="the limit before early stopping"
    )


def compare(
    families: Mapping[str, Family],
    train: Split,
    dev: Split,
    score: Callable[[Any], dict[str, float]],
    arguments: argparse.Namespace,
) -> dict[str, dict]:
    """Selects each family's hyperparameter by dev loss at seed 0, then runs `score` on it for every seed."""
    fitted: dict[tuple, Any] = {}  # families share some candidates

    def fit(family: Family, value: float, seed: int) -> Any:
        if (key := (family.estimator, family.setting, value, seed)) not in fitted:
            log(f"{family.estimator.__name__}, {family.setting} {value:.3g}, seed {seed}")
            model = family.estimator(**{family.setting: value}, random_state=seed)
            if family.estimator is LogisticRegression:
                fitted[key] = make_pipeline(StandardScaler(), model.set_params(max_iter=1000)).fit(*train)
            else:
                model.set_params(device=arguments.device, max_epochs=arguments.max_epochs)
                model.set_params(**{k: x for k, x in PAPER.items() if k in model.get_params()})
                fitted[key] = model.fit(*train, X_val=dev[0], y_val=dev[1])
        return fitted[key]

    results = {}
    for name, family in families.items():
        trials = [fit(family, value, 0) for value in family.candidates]
        losses = [log_loss(dev[1], x.predict_proba(dev[0]), labels=x.classes_) for x in trials]
        chosen = family.candidates[int(np.argmin(losses))]
        count = 1 if family.estimator is LogisticRegression else arguments.seeds  # deterministic
        results[name] = {
            "setting": family.setting,
            "candidates": list(family.candidates),
            "dev_losses": np.round(losses, 4).tolist(),
            "chosen": chosen,
            "scores": figures.summaries([score(fit(family, chosen, seed)) for seed in range(count)]),
        }
    return results


def gains(models: Mapping[str, dict], score: str) -> dict[str, dict]:
    """The first model's score minus each other model's."""
    ours, *others = models
    return {
        x: figures.paired_difference(models[ours]["scores"][score], models[x]["scores"][score])
        for x in others
    }


def markdown(results: dict, columns: Mapping[str, tuple[str, int]]) -> str:
    """`columns` gives each score's heading and digits."""

    def row(name: str, model: dict) -> Iterator[str]:
        yield from (name, f"`{model['setting']}={model['chosen']:.2g}`")
        yield from (figures.cell(model["scores"][score], digits) for score, (_, digits) in columns.items())
        yield figures.interval_cell(results["gains"].get(name))

    header = ("model", "setting", *(heading for heading, _ in columns.values()), "the first row's gain")
    return figures.table(header, (list(row(*x)) for x in results["models"].items()))
