"""The estimators' base class: input encoding, `fit`, `explain` and the tail ratio."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.base import BaseEstimator
from sklearn.utils import check_consistent_length, check_random_state, check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from tilefuse.chainzrule import networks, tails
from tilefuse.chainzrule.attribution import integrated_gradients
from tilefuse.chainzrule.columns import Columns, Vectors, as_table
from tilefuse.chainzrule.ensemble import Ensemble, ensemble_loss
from tilefuse.chainzrule.splits import Split, split, weighted_rows
from tilefuse.utils.checks import check_integer
from tilefuse.utils.extras import train_extra

DREG_STRENGTH = 10**-2.5
PAPER: dict[str, Any] = {"n_estimators": 1, "n_bins": 1}  # the arguments that give the paper's model
_MEMBERS, _MAX_MEMBER_WIDTH = 4, 256
_IMPORTANCE_SAMPLES = 500


class NetworkEstimator(BaseEstimator):
    """Base class of the estimators. Subclasses define the target encoding, the head and the loss."""

    # For estimators that were stored before these attributes existed.
    n_estimators: Any = 1
    n_bins: Any = 1
    _mean_row: Any = None
    _fitted_members = 1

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
        device: str | torch.device = "cpu",
        random_state: Any = None,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.n_estimators = n_estimators
        self.n_bins = n_bins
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

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        vectors: Vectors = (),
    ) -> Self:
        """Trains the network from scratch.

        Args:
            X: (n_samples, n_features). A DataFrame, array, list of rows or sparse matrix. It may hold
                unscaled numbers, dates, categories and missing values.
            y: (n_samples,) targets. The regressor also takes (n_samples, n_targets).
            sample_weight: (n_samples,) weights of the rows' losses. Rows of weight 0 are left out.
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
        with train_extra():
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
        weights = None
        if sample_weight is not None:
            table, y, weights = weighted_rows(table, y, sample_weight)
        targets = self._fit_targets(y)
        check_consistent_length(table, targets)
        self._columns = Columns.fit(table, vectors, self.n_bins)
        rows = torch.from_numpy(self._columns.encode(table))
        self._mean_row = rows.numpy().mean(0, dtype=np.float64).tolist()

        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        generator = torch.Generator().manual_seed(seed)
        given = None if X_val is None else self._encode_pair(X_val, y_val)
        splits = split(
            (rows, targets, *self._weights(targets, weights)),
            given and (*given, *self._weights(given[1], None)),
            self.validation_fraction * self.early_stopping,
            self._members(),
            generator,
        )
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            network = self._train(*splits, device, generator)
            network.double().eval().calibrate_bounds([rows, *(given or ())[:1]])
        self.network_, self._fitted_members = network, self._members()
        sample = rows[torch.randperm(len(rows), generator=generator)[:_IMPORTANCE_SAMPLES]]
        sizes = np.abs(self._attribute(sample, self._importance_readouts(sample))).mean((0, 2))
        self.feature_importances_ = sizes / (sizes.sum() or 1)
        return self

    def explain(self, X: Any, baseline: Any = None) -> np.ndarray:
        """Returns how much each column moved each row's output away from the baseline's.

        These are integrated gradients, and a row's sum to its output less the baseline's. The output is:

        - for a regressor, the prediction, in the units of `y`;
        - for two classes, the log-odds of `classes_[1]`;
        - for more, each class's log-probability less the mean of those;
        - for ordered classes, the score: the log-odds of a class above any given one, up to a constant.

        Args:
            X: (n_samples, n_features).
            baseline: (1, n_features), a row to compare with. By default it is the mean of the encoded
                training rows, whose output is `base_value_`.

        Returns:
            (n_samples, n_features), or (n_samples, n_features, n_outputs) if there are several outputs.
        """
        check_is_fitted(self)
        start = None if baseline is None else self._encode(baseline)
        if start is not None and len(start) != 1:
            raise ValueError(f"baseline must be one row; got {len(start)}")
        found = self._in_units(self._attribute(self._encode(X), self._readout()[0], start))
        return found[..., 0] if found.shape[2] == 1 else found

    @property
    def base_value_(self) -> Any:
        check_is_fitted(self)
        with torch.no_grad():
            output = F.linear(self.network_.hidden(self._baseline()), *self._readout())[0].numpy()
        values = self._in_units(output, shifted=True)
        return values.item() if len(values) == 1 else values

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

    def _loss(self, output: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        raise NotImplementedError

    def _weights(self, targets: Tensor, weights: Tensor | None) -> tuple[Tensor, ...]:
        """Returns the rows' weights in the loss, or nothing if they have none."""
        return () if weights is None else (weights,)

    def _build_network(self, members: int = 1) -> Any:
        widths = [members * x for x in self._widths()]
        return networks.BoundedChainzRule(
            self._columns.width, widths, self._build_head(widths[-1]), self.dreg
        )

    def _members(self) -> int:
        if self.n_estimators != "auto":
            return int(self.n_estimators)
        return _MEMBERS if max(self._widths()) <= _MAX_MEMBER_WIDTH else 1

    def _train(
        self, training: Split, validation: Split | None, device: torch.device, generator: torch.Generator
    ) -> Any:
        """Returns the trained network, on the CPU."""
        with train_extra():  # it takes seconds to import, and prediction does not need it
            from tilefuse.chainzrule.fitting import FitConfig, fit_network

        def create(members: int) -> Any:
            networks.init_weights(network := self._build_network(members), generator)
            return network

        size = min(max(len(training[0]) // 8, 8), 128) if self.batch_size == "auto" else int(self.batch_size)
        config = FitConfig(self._learning_rate(), self.weight_decay, size, self.max_epochs, self.patience)
        network = trained = create(members := self._members())
        loss: Any = self._loss
        if members > 1:
            trained, loss = Ensemble([create(1) for _ in range(members)]), ensemble_loss(loss)
        copies: Any = [part and [x.to(device, copy=True) for x in part] for part in (training, validation)]
        history = fit_network(trained.to(device), loss, copies[0], copies[1], config, generator)
        self.loss_curve_, self.validation_curve_ = history.training, history.validation
        self.n_iter_, self.best_epoch_ = len(history.training), history.best_epoch
        if members > 1:
            trained.merge_into(network)
        return network.cpu()

    def _readout(self) -> tuple[Tensor, Tensor]:
        """The weight (outputs, H) and bias that map the last hidden layer to what `explain` explains."""
        head = networks.linear_head(self.network_)
        return head.weight.detach(), head.bias.detach()

    def _importance_readouts(self, rows: Tensor) -> Iterable[Tensor]:
        return self._readout()[0]

    def _in_units(self, values: np.ndarray, shifted: bool = False) -> np.ndarray:
        """Converts differences of outputs (..., outputs), or with `shifted` outputs, to the user's units."""
        return values

    def _baseline(self) -> Tensor:
        return torch.tensor([self._mean_row or [0.0] * self._columns.width], dtype=torch.float64)

    def _attribute(self, rows: Tensor, readouts: Iterable[Tensor], start: Tensor | None = None) -> np.ndarray:
        """Returns (n_samples, n_features, readouts)."""
        (baseline,) = self._baseline() if start is None else start
        found = (integrated_gradients(self.network_, rows, baseline, x).numpy() for x in readouts)
        return np.stack([self._columns.sum_by_column(x) for x in found], axis=2)

    def _encode(self, X: Any) -> Tensor:
        table = as_table(X, polars_dtypes=self._mean_row is not None)  # as it was in `fit`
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
        widths, inputs = self._widths(), self._columns.width - self._columns.ramps
        return max(1e-2 * min(64 / max(inputs, *widths), 1) * min(2 / len(widths), 1), 1e-3)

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
        given = [x for x in ("batch_size", "n_estimators", "n_bins") if getattr(self, x) != "auto"]
        for name in ("max_epochs", "patience", *given):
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
