"""ChainzRule as scikit-learn estimators, and the tail ratio. Only the estimators need the train extra."""

import importlib
from typing import TYPE_CHECKING, Any

from tilefuse.chainzrule.ordinal import OrdinalHead
from tilefuse.chainzrule.tails import tail_ratio
from tilefuse.utils.extras import train_extra

if TYPE_CHECKING:
    from tilefuse.chainzrule.estimators import (
        ChainzRuleClassifier,
        ChainzRuleOrdinalClassifier,
        ChainzRuleRegressor,
    )

__all__ = [
    "ChainzRuleClassifier",
    "ChainzRuleOrdinalClassifier",
    "ChainzRuleRegressor",
    "OrdinalHead",
    "tail_ratio",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with train_extra():
        return getattr(importlib.import_module("tilefuse.chainzrule.estimators"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
