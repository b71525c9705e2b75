"""The models of a study and their hyperparameter search spaces."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from scipy.stats import qmc
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import SVC, SVR

from tilefuse.chainzrule.base import DREG_STRENGTH, PAPER
from tilefuse.chainzrule.baselines import MLPClassifier, MLPRegressor
from tilefuse.chainzrule.estimators import ChainzRuleClassifier, ChainzRuleRegressor

Range = tuple[
    Any, float, float
]  # (default, low, high); trials after the first are log-uniform in [low, high]


@dataclass(frozen=True)
class Model:
    """A display name, a search space, and factories of a classifier and a regressor, where there is one."""

    title: str
    create: Callable[..., Any] | None
    ranges: dict[str, Range] = field(default_factory=dict)
    create_regressor: Callable[..., Any] | None = None

    def factory(self, task: str) -> Any:
        return self.create_regressor if task == "regression" else self.create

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


def _xgboost(name: str, **settings: Any) -> Any:
    import xgboost

    return getattr(xgboost, name)(n_estimators=300, early_stopping_rounds=10, subsample=0.8, **settings)


def _svr(random_state: int, **settings: Any) -> SVR:
    return SVR(**settings)


def _network(title: str, kinds: tuple[type, type], fixed: dict[str, Any], **ranges: Range) -> Model:
    classifier, regressor = (partial(x, **fixed) for x in kinds)
    return Model(title, classifier, {"learning_rate": ("auto", 1e-3, 2e-2), **ranges}, regressor)


_DREG = DREG_STRENGTH, 1e-3, 1e-1
_OURS, _MLP = (ChainzRuleClassifier, ChainzRuleRegressor), (MLPClassifier, MLPRegressor)
# The names that `study(models=...)` accepts.
MODELS = {
    "chainzrule": _network("ChainzRule", _OURS, PAPER, dreg=_DREG),
    "chainzrule-ensemble": _network("ChainzRule, ensemble", _OURS, {}, dreg=_DREG),
    "chainzrule-no-dreg": _network("ChainzRule, no DREG", _OURS, PAPER | {"dreg": 0.0}),
    "mlp": _network("MLP", _MLP, {}),
    "mlp-dropout": _network("MLP, dropout", _MLP, {}, dropout=(0.2, 0.1, 0.6)),
    "mlp-weight-decay": _network("MLP, weight decay", _MLP, {}, weight_decay=(0.1, 0.01, 3.0)),
    "mlp-spectral-norm": _network("MLP, spectral norm", _MLP, {"spectral_norm": True}),
    "mlp-gradient-penalty": _network("MLP, gradient penalty", _MLP, {}, gradient_penalty=(0.1, 0.01, 3.0)),
    "mlp-dreg": _network("MLP, DREG", _MLP, {}, dreg=_DREG),
    "logistic-regression": Model(
        "Logistic regression", partial(LogisticRegression, max_iter=1000), {"C": (1.0, 0.01, 30.0)}
    ),
    "ridge": Model("Ridge regression", None, {"alpha": (1.0, 0.03, 100.0)}, Ridge),
    "svm": Model("SVM", SVC, {"C": (1.0, 0.1, 100.0), "gamma": ("scale", 1e-3, 0.3)}, _svr),
    "random-forest": Model(
        "Random forest",
        RandomForestClassifier,
        {"min_samples_leaf": (1, 1, 10), "max_features": ("sqrt", 0.1, 0.8)},
        RandomForestRegressor,
    ),
    "xgboost": Model(
        "XGBoost",
        partial(_xgboost, "XGBClassifier"),
        {"learning_rate": (0.1, 0.03, 0.3), "max_depth": (4, 2, 8)},
        partial(_xgboost, "XGBRegressor"),
    ),
}
