"""Converts a fitted estimator to and from JSON data and tensors, so that it can be stored without pickle.

The state includes the preprocessing, and the restored estimator's predictions are bit-identical.
`from_state` executes nothing from its input. Versioning is left to the file format that holds the state.
"""

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from tilefuse.chainzrule.base import PAPER
from tilefuse.chainzrule.columns import Columns
from tilefuse.chainzrule.estimators import (
    ChainzRuleClassifier,
    ChainzRuleOrdinalClassifier,
    ChainzRuleRegressor,
)
from tilefuse.chainzrule.scaling import Scale

_ESTIMATORS: dict[str, Any] = {
    "classifier": ChainzRuleClassifier,
    "ordinal": ChainzRuleOrdinalClassifier,
    "regressor": ChainzRuleRegressor,
}
_JSON_ATTRIBUTES = ("n_features_in_", "n_iter_", "best_epoch_", "loss_curve_", "validation_curve_")
_ARRAY_ATTRIBUTES = ("feature_names_in_", "classes_", "order_", "feature_importances_")


def to_state(estimator: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns a JSON-serialisable description and the weights. A `RandomState` is stored as None."""
    kinds = [name for name, kind in _ESTIMATORS.items() if isinstance(estimator, kind)]
    if not kinds:
        raise TypeError(f"only the ChainzRule estimators can be stored; got {type(estimator).__name__}")
    check_is_fitted(estimator)
    arrays = {name: getattr(estimator, name) for name in _ARRAY_ATTRIBUTES if hasattr(estimator, name)}
    members = estimator._fitted_members
    description = {
        "kind": kinds[0],
        "parameters": {name: _to_json(value) for name, value in estimator.get_params().items()},
        "widths": [layer.out_features // members for layer in estimator.network_.layers],
        "members": members,
        "mean_row": estimator._mean_row,
        "columns": estimator._columns.to_json(),
        "targets": [asdict(scale) for scale in getattr(estimator, "_scales", [])],
        "attributes": {name: getattr(estimator, name) for name in _JSON_ATTRIBUTES},
        "arrays": {name: {"dtype": x.dtype.str, "values": _to_json(x)} for name, x in arrays.items()},
    }
    return description, {name: x.clone() for name, x in estimator.network_.state_dict().items()}


def from_state(description: dict[str, Any], tensors: dict[str, Tensor]) -> Any:
    """The inverse of `to_state`. Raises ValueError if the state is damaged."""
    try:
        return _rebuild(description, tensors)
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"the stored estimator is damaged: {type(error).__name__}: {error}") from error


def _rebuild(description: dict[str, Any], tensors: dict[str, Tensor]) -> Any:
    parameters = PAPER | description["parameters"] | {"hidden_layer_sizes": tuple(description["widths"])}
    if isinstance(parameters.get("class_weight"), list):
        parameters["class_weight"] = dict(parameters["class_weight"])
    estimator = _ESTIMATORS[description["kind"]](**parameters)
    estimator._columns = Columns.from_json(description["columns"])
    estimator._fitted_members, estimator._mean_row = (
        description.get("members", 1),
        description.get("mean_row"),
    )
    if description["targets"]:
        estimator._scales = [Scale(**scale) for scale in description["targets"]]
    for name in _JSON_ATTRIBUTES:
        setattr(estimator, name, description["attributes"][name])
    for name in _ARRAY_ATTRIBUTES:
        if array := description["arrays"].get(name):
            setattr(estimator, name, np.array(array["values"], dtype=array["dtype"]))
    if not all(x.isfinite().all() for x in tensors.values()):
        raise ValueError("the stored estimator is damaged: its weights are not finite")
    network = estimator._build_network(estimator._fitted_members)
    network.load_state_dict(
        {name: x.to(torch.float64, copy=True) for name, x in tensors.items()}, assign=True
    )
    estimator.network_ = network.eval()
    return estimator


def _to_json(value: Any) -> Any:
    if isinstance(value, np.random.RandomState):
        return None
    if isinstance(value, torch.device):
        return str(value)
    if isinstance(value, dict):  # as pairs, since JSON's keys are strings
        return _to_json(list(value.items()))
    if isinstance(value, np.generic):
        return value.item()
    return [_to_json(x) for x in value] if pd.api.types.is_list_like(value) else value
