"""The estimators' base class: input encoding, the validation split, `fit` and the tail ratio."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_consistent_length, check_random_state, check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from tilefuse.chainzrule import networks, tails
from tilefuse.chainzrule.columns import Columns, Vectors, as_table
from tilefuse.utils.checks import check_integer
from tilefuse.utils.extras import train_extra

DREG_STRENGTH = 10**-2.5
_MIN_VALIDATION_SAMPLES = 5  # a smaller validation set is too noisy for early stopping


class NetworkEstimator(BaseEstimator):
    """Base class of the estimators. Subclasses define the target encoding, the head and the loss."""

    def __init__(
        self,
        hidden_layer_sizes: Sequence[int] = (64, 64),
        *,
        dreg: float = DREG_STRENGTH,
        learning_rate: float | str = "auto",
        weight_decay: float = 0.0,
        batch_size: int | str = "auto",
        max_epochs: int = 200,
        early_stopping: bool = True,
        validation_fraction: float = 0.15,
        patience: int = 10,
        device: str | torch.device = "cpu",
        random_state: Any = None,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.dreg = dreg
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.batch_size = batch_size
        self.max_epochs = max_epochs
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.patience = patience
        self.device = device
        self.random_state = random_state

    def fit(self, X: Any, y: Any, *, X_val: Any = None, y_val: Any = None, vectors: Vectors = ()) -> Self:
        """Trains the network from scratch.

        Args:
            X: (n_samples, n_features). A DataFrame, array, list of rows or sparse matrix. It may hold
                unscaled numbers, dates, categories and missing values.
            y: (n_samples,) targets. The regressor also takes (n_samples, n_targets).
            X_val: (n_val, n_features) validation samples for early stopping. If given, all of `X` is
                trained on; otherwise `validation_fraction` of it is held out.
            y_val: The targets of `X_val`.
            vectors: The column indices of each embedding in `X`, such as `[range(5, 389)]`. If `X` has
                other columns too, each embedding is scaled to the total variance of four columns.

        Returns:
            The fitted estimator.

        Raises:
            FloatingPointError: If training diverges. The estimator is then left unfitted.
        """
        # Imported here because they take seconds, and prediction does not need them.
        with train_extra():
            from tilefuse.chainzrule.fitting import FitConfig, fit_network
            from tilefuse.utils.devices import find_device

        self.__dict__.pop("network_", None)  # a failed fit must not leave an old network with new columns
        self._check_parameters()
        device = find_device(self.device)
        if (X_val is None) != (y_val is None):
            raise ValueError("X_val and y_val must be given together")
        if X_val is not None and not self.early_stopping:
            raise ValueError("X_val and y_val are for early stopping, but early_stopping is False")
        table = as_table(X)
        validate_data(self, X, y, skip_check_array=True)
        targets = self._fit_targets(y)
        check_consistent_length(table, targets)
        self._columns = Columns.fit(table, vectors)
        rows = torch.from_numpy(self._columns.encode(table))

        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        generator = torch.Generator().manual_seed(seed)
        training, validation = (rows, targets), None
        if X_val is not None:
            validation = self._encode_pair(X_val, y_val)
        elif self.early_stopping:
            is_val = self._validation_mask(targets, generator)
            if is_val.sum() >= _MIN_VALIDATION_SAMPLES:
                training, validation = (rows[~is_val], targets[~is_val]), (rows[is_val], targets[is_val])

        config = FitConfig(
            self._learning_rate(),
            self.weight_decay,
            min(max(len(training[0]) // 8, 8), 128) if self.batch_size == "auto" else int(self.batch_size),
            self.max_epochs,
            self.patience,
        )
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            network = self._build_network()
            networks.init_weights(network, generator)
            splits = training, validation
            copies: Any = [split and [x.to(device, copy=True) for x in split] for split in splits]
            history = fit_network(network.to(device), self._loss, copies[0], copies[1], config, generator)
            network.cpu().double().eval().calibrate_bounds([split[0] for split in splits if split])
        self.loss_curve_, self.validation_curve_ = history.training, history.validation
        self.n_iter_, self.best_epoch_ = len(history.training), history.best_epoch
        self.network_ = network
        return self

    def tail_ratio(self, X: Any, y: Any = None) -> float:
        """Returns p99 / mean of the per-sample gradient norms with respect to the encoded inputs.

        Args:
            X: (n_samples, n_features).
            y: Optional targets. With them the gradient is that of the loss. Without, it is the Jacobian of
                the outputs: logits, ordinal log-probabilities or standardised targets.
        """
        check_is_fitted(self)
        tensors = (self._encode(X),) if y is None else self._encode_pair(X, y)
        loss = None if y is None else lambda output, targets: self._loss(output, targets) * len(output)
        norms = [
            tails.gradient_norms(self.network_, rows.double(), *targets, loss=loss)
            for rows, *targets in zip(*(x.split(networks.PREDICT_BATCH_SIZE) for x in tensors), strict=True)
        ]
        return tails.tail_ratio_from_norms(torch.cat(norms))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "network_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def _fit_targets(self, y: Any) -> Tensor:
        raise NotImplementedError

    def _encode_targets(self, y: Any) -> Tensor:
        raise NotImplementedError

    def _build_head(self, width: int) -> nn.Module:
        """Returns the output layer, on the meta device."""
        raise NotImplementedError

    def _loss(self, output: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError

    def _build_network(self) -> Any:
        widths = self._widths()
        return networks.BoundedChainzRule(
            self._columns.width, widths, self._build_head(widths[-1]), self.dreg
        )

    def _validation_mask(self, targets: Tensor, generator: torch.Generator) -> Tensor:
        """A stratified (n_samples,) mask of `validation_fraction`. Each class keeps a training sample."""
        classes = torch.zeros(len(targets)) if targets.is_floating_point() else targets
        order = torch.randperm(len(targets), generator=generator)
        order = order[classes[order].argsort(stable=True)]
        quota = (torch.arange(len(targets) + 1, dtype=torch.float64) * self.validation_fraction).floor()
        first_of_class = classes[order].diff(prepend=classes.new_tensor([-1])) != 0
        return ((quota.diff() > 0) & ~first_of_class)[order.argsort()]

    def _encode(self, X: Any) -> Tensor:
        table = as_table(X)
        validate_data(self, X, reset=False, skip_check_array=True)
        return torch.from_numpy(self._columns.encode(table))

    def _encode_pair(self, X: Any, y: Any) -> tuple[Tensor, Tensor]:
        rows, targets = self._encode(X), self._encode_targets(y)
        check_consistent_length(rows, targets)
        return rows, targets

    def _outputs(self, X: Any) -> Tensor:
        check_is_fitted(self)
        return networks.batched_forward(self.network_, self._encode(X))

    def _learning_rate(self) -> float:
        if self.learning_rate != "auto":
            return float(self.learning_rate)
        # Adam's step is about the same for every weight, so its effect grows with fan-in and depth.
        widths = self._widths()
        return max(1e-2 * min(64 / max(self._columns.width, *widths), 1) * min(2 / len(widths), 1), 1e-3)

    def _widths(self) -> list[int]:
        sizes: Any = self.hidden_layer_sizes
        widths = list(sizes) if np.iterable(sizes) else [sizes]
        if not widths:
            raise ValueError("hidden_layer_sizes must list a width for each layer; got none")
        for width in widths:
            check_integer("a width in hidden_layer_sizes", width, least=1)
        return [int(width) for width in widths]

    def _check_parameters(self) -> None:
        self._widths()
        for name in ("max_epochs", "patience", *([] if self.batch_size == "auto" else ["batch_size"])):
            check_integer(name, getattr(self, name), least=1)
        check_scalar(self.early_stopping, "early_stopping", (bool, np.bool_))
        self._check_number("dreg")
        self._check_number("weight_decay")
        if self.learning_rate != "auto":
            self._check_number("learning_rate", allow_zero=False)
        self._check_number("validation_fraction", allow_zero=False, below=1)

    def _check_number(self, name: str, *, allow_zero: bool = True, below: float = math.inf) -> None:
        value = getattr(self, name)
        check_scalar(value, name, numbers.Real)
        if not (0 < value < below or (allow_zero and value == 0)):
            raise ValueError(
                f"{name} must be {'0 or more' if allow_zero else 'above 0'}, and below {below}; got {value}"
            )
