"""The scikit-learn estimators. See docs/chainzrule.md."""

import dataclasses
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import assert_all_finite, check_array, column_or_1d
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from torch import Tensor, nn

from tilefuse.chainzrule.base import DREG_STRENGTH, NetworkEstimator
from tilefuse.chainzrule.networks import batched_forward
from tilefuse.chainzrule.ordinal import OrdinalHead
from tilefuse.chainzrule.scaling import Scale

_MAX_TARGET = 1e15  # as a z-score; its square still fits in float32


class _Classifier(ClassifierMixin, NetworkEstimator):
    class_weight: Any = None  # for classifiers that were stored before it existed

    def __init__(
        self,
        hidden_layer_sizes: Sequence[int] = (64, 64),
        *,
        n_estimators: int | str = "auto",
        n_bins: int | str = "auto",
        dreg: float = DREG_STRENGTH,
        learning_rate: float | str = "auto",
        weight_decay: float = 0.0,
        batch_size: int | str = "auto",
        max_epochs: int = 200,
        early_stopping: bool = True,
        validation_fraction: float = 0.15,
        patience: int = 10,
        class_weight: Any = None,
        device: str | torch.device = "cpu",
        random_state: Any = None,
    ) -> None:
        super().__init__(
            hidden_layer_sizes,
            n_estimators=n_estimators,
            n_bins=n_bins,
            dreg=dreg,
            learning_rate=learning_rate,
            weight_decay=weight_decay,
            batch_size=batch_size,
            max_epochs=max_epochs,
            early_stopping=early_stopping,
            validation_fraction=validation_fraction,
            patience=patience,
            device=device,
            random_state=random_state,
        )
        self.class_weight = class_weight

    def predict(self, X: Any) -> np.ndarray:
        """Returns the most probable class of each row of `X`: (n_samples,)."""
        indices = self.predict_proba(X).argmax(1)
        return self.classes_[indices]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns the class probabilities: (n_samples, n_classes), in the order of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Returns the class log-probabilities: (n_samples, n_classes), in the order of `classes_`."""
        return (
            self._outputs(X)
            .log_softmax(1)
            .numpy()[:, pd.Index(self._output_classes()).get_indexer(self.classes_)]
        )

    def _output_classes(self) -> np.ndarray:
        """The class of each of the network's outputs."""
        return self.classes_

    def _fit_targets(self, y: Any) -> Tensor:
        labels = as_labels(y)
        check_classification_targets(labels)
        self.classes_ = np.unique(labels)
        if len(self.classes_) < 2:
            raise ValueError(f"y must hold two classes or more; got one class, {self.classes_.tolist()[0]!r}")
        self._fit_order(y)
        return self._encode_targets(labels)

    def _fit_order(self, y: Any) -> None:
        pass

    def _encode_targets(self, y: Any) -> Tensor:
        labels = as_labels(y)
        codes = pd.Index(self._output_classes()).get_indexer(labels)
        if (codes < 0).any():
            raise ValueError(f"the class {labels[codes < 0].tolist()[0]!r} is not in the training data")
        return torch.tensor(codes, dtype=torch.int64)

    def _build_head(self, width: int) -> nn.Module:
        return nn.Linear(width, len(self.classes_), device="meta")

    def _loss(self, output: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        if weights is None:
            return F.cross_entropy(output, targets)
        return (F.cross_entropy(output, targets, reduction="none") * weights).mean()

    def _weights(self, targets: Tensor, weights: Tensor | None) -> tuple[Tensor, ...]:
        if self.class_weight is None:
            return super()._weights(targets, weights)
        labels = self._output_classes()[targets.numpy()]
        by_class = torch.tensor(compute_sample_weight(self.class_weight, labels), dtype=torch.float32)
        if not (by_class.isfinite().all() and by_class.min() >= 0 and by_class.any()):
            raise ValueError(
                f"class_weight must be finite, 0 or more, and not all 0; got {self.class_weight}"
            )
        return (by_class if weights is None else by_class * weights,)

    def _readout(self) -> tuple[Tensor, Tensor]:
        weight, bias = super()._readout()
        if len(weight) == 2:
            return weight.diff(dim=0), bias.diff()
        return (weight, bias) if len(weight) == 1 else (weight - weight.mean(0), bias - bias.mean())

    def _importance_readouts(self, rows: Tensor) -> Iterable[Tensor]:
        """One readout: towards each row's predicted class, or for ordered classes towards a higher one."""
        weight, _ = self._readout()
        if isinstance(self.network_.head, OrdinalHead):
            return weight
        by_class = torch.cat([-weight, weight]) if len(weight) == 1 else weight
        return [by_class[batched_forward(self.network_, rows).argmax(1)]]


class ChainzRuleClassifier(_Classifier):
    """A neural network classifier with learnable cubic activations and a Jacobian penalty (DREG).

    It takes raw tables: it standardises numbers and dates, one-hot encodes categories and imputes missing
    values itself. It minimises cross-entropy plus DREG with AdamW, and keeps an EMA of the weights.

    Reference: Martnishn, 2026, "ChainzRule: Sample-Efficient, Robust Deep Learning Across Tabular, NLP, and
    Vision Tasks" (arXiv 2605.24340).

    Args:
        hidden_layer_sizes: The width of each hidden layer.
        n_estimators: How many networks are trained side by side and averaged. Each holds out other rows.
            "auto" is 4, or 1 if a layer is wider than 256. The paper's model has 1.
        n_bins: The quantile bins of each numeric column, which add piecewise-linear inputs. "auto" is one
            for 32 samples, up to 16, or 1 past 100 such columns or 2²⁸ cells. 1 adds none, as in the paper.
        dreg: The weight of DREG, the sum over hidden layers of the squared Frobenius norm of the layer's
            Jacobian with respect to the input. 0 turns it off.
        learning_rate: AdamW's constant learning rate. "auto" is 1e-2 for up to 2 layers and 64 inputs or
            neurons per layer, and falls in proportion for larger networks, to no less than 1e-3.
        weight_decay: AdamW's weight decay, applied to the weight matrices only.
        batch_size: Samples per step. "auto" is an eighth of the training samples, clipped to [8, 128].
        max_epochs: The maximum number of epochs.
        early_stopping: Whether to stop when the validation loss stops improving, and restore the best epoch.
        validation_fraction: The fraction of the samples held out for early stopping, stratified if there are
            classes. Unused if `fit` gets `X_val`. If it gives fewer than 5 samples, none are held out.
        patience: The number of epochs without improvement after which training stops.
        class_weight: A dict from classes to the weights of their rows' losses, or "balanced" to give each
            class the same total. It multiplies `sample_weight`.
        device: Where to train: "cpu", "cuda", "cuda:N" or "auto". Prediction runs on the CPU in float64.
        random_state: An int, `RandomState` or None. It seeds the initial weights, the validation split and
            the batch order.

    Attributes:
        classes_: (n_classes,) sorted class labels.
        n_features_in_: The number of columns seen in `fit`.
        feature_names_in_: (n_features_in_,) column names. Defined only if all of `X`'s names are strings.
        feature_importances_: (n_features_in_,) each column's share of the mean absolute attribution, on up
            to 500 training rows.
        base_value_: The output that `explain` starts from.
        network_: The fitted `tilefuse.nn.ChainzRule`, with all the networks side by side in its layers. It
            takes encoded rows, in float64.
        loss_curve_: The training loss of each epoch, including the penalty.
        validation_curve_: The validation loss of each epoch. Empty if there was no validation set.
        n_iter_: The number of epochs that ran.
        best_epoch_: The epoch whose weights were kept, counted from 1.

    Example:
        >>> import pandas as pd
        >>> from tilefuse.chainzrule import ChainzRuleClassifier
        >>> X = pd.DataFrame({"age": [25, 32, None, 61, 70, 58] * 10, "city": ["Oslo", "Rome"] * 30})
        >>> y = ["no", "no", "no", "yes", "yes", "yes"] * 10
        >>> model = ChainzRuleClassifier((16,), max_epochs=10, random_state=0).fit(X, y)
        >>> model.predict(pd.DataFrame({"age": [28, 66], "city": ["Rome", "Oslo"]})).tolist()
        ['no', 'yes']
        >>> model.predict_proba(X).shape
        (60, 2)
    """


class ChainzRuleOrdinalClassifier(_Classifier):
    """A ChainzRule classifier for ordered classes, such as ratings.

    The network outputs one score, and P(class <= k) = sigmoid(t_k - score) with learned thresholds t_k (see
    `OrdinalHead`). Preprocessing and training are those of `ChainzRuleClassifier`.

    References: Martnishn, 2026, "ChainzRule: Sample-Efficient, Robust Deep Learning Across Tabular, NLP, and
    Vision Tasks" (arXiv 2605.24340); McCullagh, 1980, "Regression Models for Ordinal Data".

    Args:
        hidden_layer_sizes: The width of each hidden layer.
        order: The classes from lowest to highest. By default, the categories of `y` if it is an ordered
            pandas categorical, and otherwise the sorted labels.
        n_estimators: How many networks are trained side by side and averaged. Each holds out other rows.
            "auto" is 4, or 1 if a layer is wider than 256. The paper's model has 1.
        n_bins: The quantile bins of each numeric column, which add piecewise-linear inputs. "auto" is one
            for 32 samples, up to 16, or 1 past 100 such columns or 2²⁸ cells. 1 adds none, as in the paper.
        dreg: The weight of DREG, the sum over hidden layers of the squared Frobenius norm of the layer's
            Jacobian with respect to the input. 0 turns it off.
        learning_rate: AdamW's constant learning rate. "auto" is 1e-2 for up to 2 layers and 64 inputs or
            neurons per layer, and falls in proportion for larger networks, to no less than 1e-3.
        weight_decay: AdamW's weight decay, applied to the weight matrices only.
        batch_size: Samples per step. "auto" is an eighth of the training samples, clipped to [8, 128].
        max_epochs: The maximum number of epochs.
        early_stopping: Whether to stop when the validation loss stops improving, and restore the best epoch.
        validation_fraction: The fraction of the samples held out for early stopping, stratified if there are
            classes. Unused if `fit` gets `X_val`. If it gives fewer than 5 samples, none are held out.
        patience: The number of epochs without improvement after which training stops.
        class_weight: A dict from classes to the weights of their rows' losses, or "balanced" to give each
            class the same total. It multiplies `sample_weight`.
        device: Where to train: "cpu", "cuda", "cuda:N" or "auto". Prediction runs on the CPU in float64.
        random_state: An int, `RandomState` or None. It seeds the initial weights, the validation split and
            the batch order.

    Attributes:
        classes_: (n_classes,) class labels. They and the columns of `predict_proba` are sorted, as
            scikit-learn's metrics assume, and do not follow `order`.
        order_: (n_classes,) class labels from lowest to highest.
        n_features_in_: The number of columns seen in `fit`.
        feature_names_in_: (n_features_in_,) column names. Defined only if all of `X`'s names are strings.
        feature_importances_: (n_features_in_,) each column's share of the mean absolute attribution, on up
            to 500 training rows.
        base_value_: The output that `explain` starts from.
        network_: The fitted `tilefuse.nn.ChainzRule`, with all the networks side by side in its layers. It
            takes encoded rows, in float64.
        loss_curve_: The training loss of each epoch, including the penalty.
        validation_curve_: The validation loss of each epoch. Empty if there was no validation set.
        n_iter_: The number of epochs that ran.
        best_epoch_: The epoch whose weights were kept, counted from 1.

    Example:
        >>> from tilefuse.chainzrule import ChainzRuleOrdinalClassifier
        >>> X, y = [[1], [5], [9]] * 20, ["poor", "fair", "good"] * 20
        >>> order = ["poor", "fair", "good"]
        >>> model = ChainzRuleOrdinalClassifier((16,), order=order, max_epochs=10, random_state=0).fit(X, y)
        >>> model.predict([[1], [9]]).tolist()
        ['poor', 'good']
        >>> model.order_.tolist(), model.classes_.tolist()
        (['poor', 'fair', 'good'], ['fair', 'good', 'poor'])
    """

    def __init__(
        self,
        hidden_layer_sizes: Sequence[int] = (64, 64),
        *,
        order: Sequence[Any] | None = None,
        n_estimators: int | str = "auto",
        n_bins: int | str = "auto",
        dreg: float = DREG_STRENGTH,
        learning_rate: float | str = "auto",
        weight_decay: float = 0.0,
        batch_size: int | str = "auto",
        max_epochs: int = 200,
        early_stopping: bool = True,
        validation_fraction: float = 0.15,
        patience: int = 10,
        class_weight: Any = None,
        device: str | torch.device = "cpu",
        random_state: Any = None,
    ) -> None:
        super().__init__(
            hidden_layer_sizes,
            n_estimators=n_estimators,
            n_bins=n_bins,
            dreg=dreg,
            learning_rate=learning_rate,
            weight_decay=weight_decay,
            batch_size=batch_size,
            max_epochs=max_epochs,
            early_stopping=early_stopping,
            validation_fraction=validation_fraction,
            patience=patience,
            class_weight=class_weight,
            device=device,
            random_state=random_state,
        )
        self.order = order

    def _output_classes(self) -> np.ndarray:
        return self.order_

    def _fit_order(self, y: Any) -> None:
        order: Any = self.order
        dtype = y.dtypes.iloc[0] if isinstance(y, pd.DataFrame) else getattr(y, "dtype", None)
        if order is None and isinstance(dtype, pd.CategoricalDtype) and dtype.ordered:
            order = dtype.categories
        if order is None:
            order = self.classes_
            if len(order) > 2 and isinstance(order[0], str):
                message = (
                    f"the classes are taken in alphabetical order, {order.tolist()}; give `order` to set it"
                )
                warnings.warn(message, stacklevel=4)
        if isinstance(order, str | set) or not np.iterable(order) or not pd.Index(order).is_unique:
            raise ValueError(f"order must list each class once, from lowest to highest; got {order!r}")
        ranks = pd.Index(order).get_indexer(self.classes_)
        if (ranks < 0).any():
            raise ValueError(f"order lacks the classes {self.classes_[ranks < 0].tolist()}")
        self.order_ = self.classes_[ranks.argsort()]

    def _build_head(self, width: int) -> nn.Module:
        return OrdinalHead(width, len(self.classes_), device="meta")


class ChainzRuleRegressor(RegressorMixin, NetworkEstimator):
    """A neural network regressor with learnable cubic activations and a Jacobian penalty (DREG).

    It minimises the squared error of the standardised targets plus DREG. `y` is (n_samples,) or
    (n_samples, n_targets), at any scale. Preprocessing and training are those of `ChainzRuleClassifier`.
    Activations are clamped at prediction, so predictions level off outside the range of the training data.

    Reference: Martnishn, 2026, "ChainzRule: Sample-Efficient, Robust Deep Learning Across Tabular, NLP, and
    Vision Tasks" (arXiv 2605.24340).

    Args:
        hidden_layer_sizes: The width of each hidden layer.
        n_estimators: How many networks are trained side by side and averaged. Each holds out other rows.
            "auto" is 4, or 1 if a layer is wider than 256. The paper's model has 1.
        n_bins: The quantile bins of each numeric column, which add piecewise-linear inputs. "auto" is one
            for 32 samples, up to 16, or 1 past 100 such columns or 2²⁸ cells. 1 adds none, as in the paper.
        dreg: The weight of DREG, the sum over hidden layers of the squared Frobenius norm of the layer's
            Jacobian with respect to the input. 0 turns it off.
        learning_rate: AdamW's constant learning rate. "auto" is 1e-2 for up to 2 layers and 64 inputs or
            neurons per layer, and falls in proportion for larger networks, to no less than 1e-3.
        weight_decay: AdamW's weight decay, applied to the weight matrices only.
        batch_size: Samples per step. "auto" is an eighth of the training samples, clipped to [8, 128].
        max_epochs: The maximum number of epochs.
        early_stopping: Whether to stop when the validation loss stops improving, and restore the best epoch.
        validation_fraction: The fraction of the samples held out for early stopping, stratified if there are
            classes. Unused if `fit` gets `X_val`. If it gives fewer than 5 samples, none are held out.
        patience: The number of epochs without improvement after which training stops.
        device: Where to train: "cpu", "cuda", "cuda:N" or "auto". Prediction runs on the CPU in float64.
        random_state: An int, `RandomState` or None. It seeds the initial weights, the validation split and
            the batch order.

    Attributes:
        n_features_in_: The number of columns seen in `fit`.
        feature_names_in_: (n_features_in_,) column names. Defined only if all of `X`'s names are strings.
        feature_importances_: (n_features_in_,) each column's share of the mean absolute attribution, on up
            to 500 training rows.
        base_value_: The output that `explain` starts from.
        network_: The fitted `tilefuse.nn.ChainzRule`, with all the networks side by side in its layers. It
            takes encoded rows, in float64.
        loss_curve_: The training loss of each epoch, including the penalty.
        validation_curve_: The validation loss of each epoch. Empty if there was no validation set.
        n_iter_: The number of epochs that ran.
        best_epoch_: The epoch whose weights were kept, counted from 1.

    Example:
        >>> import numpy as np
        >>> from tilefuse.chainzrule import ChainzRuleRegressor
        >>> X = np.random.default_rng(0).normal(size=(100, 2))
        >>> y = 1000 * X[:, 0] + 50
        >>> model = ChainzRuleRegressor((16,), max_epochs=10, random_state=0).fit(X, y)
        >>> model.predict(X).shape, model.score(X, y) > 0.9
        ((100,), True)
    """

    def predict(self, X: Any) -> np.ndarray:
        """Returns (n_samples,) for one target or (n_samples, n_targets) for several, in the units of `y`."""
        values = self._in_units(self._outputs(X).numpy(), shifted=True)
        return values[:, 0] if len(self._scales) == 1 else values

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _fit_targets(self, y: Any) -> Tensor:
        self._scales = [Scale.fit(column) for column in _as_target_matrix(y).T]
        return self._encode_targets(y)

    def _encode_targets(self, y: Any) -> Tensor:
        values = _as_target_matrix(y)
        if values.shape[1] != len(self._scales):
            raise ValueError(f"y has {values.shape[1]} columns, but had {len(self._scales)} in training")
        z_scores = np.stack(
            [scale.standardise(x) for scale, x in zip(self._scales, values.T, strict=True)], axis=1
        )
        return torch.from_numpy(z_scores.clip(-_MAX_TARGET, _MAX_TARGET)).float()

    def _build_head(self, width: int) -> nn.Module:
        return nn.Linear(width, len(self._scales), device="meta")

    def _loss(self, output: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        if weights is None:
            return F.mse_loss(output, targets.to(output.dtype))
        return ((output - targets).square() * weights[:, None]).mean()

    def _in_units(self, values: np.ndarray, shifted: bool = False) -> np.ndarray:
        scales = [x if shifted else dataclasses.replace(x, mean=0.0) for x in self._scales]
        return np.stack([scale.restore(values[..., i]) for i, scale in enumerate(scales)], axis=-1)


def as_labels(y: Any) -> np.ndarray:
    """Validates `y` and returns it as a 1-D array."""
    if isinstance(y, pd.Series) and not y.hasnans:
        # scikit-learn would cast nullable integers to floats.
        y = np.asarray(y.astype(object).infer_objects())
    labels = column_or_1d(y, warn=True)
    if missing := pd.isna(labels).sum():
        raise ValueError(
            f"y is NaN or empty in {missing} of {len(labels)} rows; drop the rows that have no label"
        )
    assert_all_finite(labels, input_name="y")
    return labels


def _as_target_matrix(y: Any) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):  # check_array sums the values, which may overflow
        values = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
    return values.reshape(len(values), -1)
