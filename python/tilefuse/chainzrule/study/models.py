"""The models of a study and their hyperparameter search spaces."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from scipy.stats import qmc
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

from tilefuse.chainzrule.base import DREG_STRENGTH
from tilefuse.chainzrule.baselines import MLPClassifier
from tilefuse.chainzrule.estimators import ChainzRuleClassifier

Range = tuple[
    Any, float, float
]  # (default, low, high); trials after the first are log-uniform in [low, high]


@dataclass(frozen=True)
class Model:
    """An estimator factory with a display name and a search space."""

    title: str
    create: Callable[..., Any]
    ranges: dict[str, Range] = field(default_factory=dict)

    def settings(self, trials: int, seed: int) -> list[dict[str, Any]]:
        """Hyperparameters per trial: the defaults, then Halton samples, which are the same for all models."""
        points = qmc.Halton(2, seed=seed).random(trials - 1)
        sampled = [
            {
                name: _log_interpolate(low, high, x)
                for (name, (_, low, high)), x in zip(self.ranges.items(), point, strict=False)
            }
            for point in points
        ]
        return [{name: default for name, (default, _, _) in self.ranges.items()}, *sampled]


def _log_interpolate(low: float, high: float, t: float) -> float:
    value = low * (high / low) ** t
    return round(value) if isinstance(low, int) else float(np.format_float_scientific(value, 1))


def _xgboost(**settings: Any) -> Any:
    from xgboost import XGBClassifier

    return XGBClassifier(n_estimators=300, early_stopping_rounds=10, subsample=0.8, **settings)


def _network_model(title: str, create: Callable[..., Any], **ranges: Range) -> Model:
    return Model(title, create, {"learning_rate": ("auto", 1e-3, 2e-2), **ranges})


_DREG = DREG_STRENGTH, 1e-3, 1e-1
# The names that `study(models=...)` accepts.
MODELS = {
    "chainzrule": _network_model("ChainzRule", ChainzRuleClassifier, dreg=_DREG),
    "chainzrule-no-dreg": _network_model("ChainzRule, no DREG", partial(ChainzRuleClassifier, dreg=0.0)),
    "mlp": _network_model("MLP", MLPClassifier),
    "mlp-dropout": _network_model("MLP, dropout", MLPClassifier, dropout=(0.2, 0.1, 0.6)),
    "mlp-weight-decay": _network_model("MLP, weight decay", MLPClassifier, weight_decay=(0.1, 0.01, 3.0)),
    "mlp-spectral-norm": _network_model("MLP, spectral norm", partial(MLPClassifier, spectral_norm=True)),
    "mlp-gradient-penalty": _network_model(
        "MLP, gradient penalty", MLPClassifier, gradient_penalty=(0.1, 0.01, 3.0)
    ),
    "mlp-dreg": _network_model("MLP, DREG", MLPClassifier, dreg=_DREG),
    "logistic-regression": Model(
        "Logistic regression", partial(LogisticRegression, max_iter=1000), {"C": (1.0, 0.01, 30.0)}
    ),
    "svm": Model("SVM", SVC, {"C": (1.0, 0.1, 100.0), "gamma": ("scale", 1e-3, 0.3)}),
    "random-forest": Model(
        "Random forest",
        RandomForestClassifier,
        {"min_samples_leaf": (1, 1, 10), "max_features": ("sqrt", 0.1, 0.8)},
    ),
    "xgboost": Model("XGBoost", _xgboost, {"learning_rate": (0.1, 0.03, 0.3), "max_depth": (4, 2, 8)}),
}
