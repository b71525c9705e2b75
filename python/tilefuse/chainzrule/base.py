"""What every estimator does: read a table, hold out some rows, train, and report the tail ratio."""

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
_LEAST_HELD_OUT = 5  # fewer rows say nothing about when to stop


class NetworkEstimator(BaseEstimator):
    """Subclasses say what the targets are, and may replace the network."""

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
        """Stops early on `X_val` and `y_val` if they are given, and else on a part of `X`.

        `vectors` has the positions of the columns of each embedding in `X`, such as `[range(5, 389)]`.
        Beside other columns, each then weighs as much as four of them.
        """
        # Training's imports take seconds, which prediction is spared.
        with train_extra():
            from tilefuse.chainzrule.fitting import Schedule, fit_network
            from tilefuse.utils.devices import find_device

        self.__dict__.pop("network_", None)  # a failed fit must not leave an old network with new columns
        self._check_parameters()
        device = find_device(self.device)
        if (X_val is None) != (y_val is None):
            raise ValueError("X_val and y_val must be given together")
        if X_val is not None and not self.early_stopping:
            raise ValueError("X_val and y_val serve early stopping, but early_stopping is False")
        table = as_table(X)
        validate_data(self, X, y, skip_check_array=True)
        targets = self._learn_targets(y)
        check_consistent_length(table, targets)
        self._columns = Columns.of(table, vectors)
        rows = torch.from_numpy(self._columns.encode(table))

        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        generator = torch.Generator().manual_seed(seed)
        training, validation = (rows, targets), None
        if X_val is not None:
            validation = self._labelled(X_val, y_val)
        elif self.early_stopping and (held := self._held_out(targets, generator)).sum() >= _LEAST_HELD_OUT:
            training, validation = (rows[~held], targets[~held]), (rows[held], targets[held])

        schedule = Schedule(
            self._learning_rate(),
            self.weight_decay,
            min(max(len(training[0]) // 8, 8), 128) if self.batch_size == "auto" else int(self.batch_size),
            self.max_epochs,
            self.patience,
        )
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            network = self._network()
            networks.initialise(network, generator)
            parts: Any = [part and [x.to(device, copy=True) for x in part] for part in (training, validation)]
            history = fit_network(network.to(device), self._loss, parts[0], parts[1], schedule, generator)
            network.cpu().double().eval().tighten([part[0] for part in (training, validation) if part])
        self.loss_curve_, self.validation_curve_ = history.training, history.validation
        self.n_iter_, self.best_epoch_ = len(history.training), history.best_epoch
        self.network_ = network
        return self

    def tail_ratio(self, X: Any, y: Any = None) -> float:
        """p99 / mean of the rows' gradient norms by the standardised inputs: the output's, or the loss's."""
        check_is_fitted(self)
        parts = (self._rows(X),) if y is None else self._labelled(X, y)
        loss = None if y is None else lambda output, targets: self._loss(output, targets) * len(output)
        norms = [
            tails.gradient_norms(self.network_, rows.double(), *targets, loss=loss)
            for rows, *targets in zip(*(x.split(networks.CHUNK) for x in parts), strict=True)
        ]
        return tails.ratio_of(torch.cat(norms))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "network_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def _learn_targets(self, y: Any) -> Tensor:
        raise NotImplementedError

    def _targets(self, y: Any) -> Tensor:
        raise NotImplementedError

    def _head(self, width: int) -> nn.Module:
        """On the meta device."""
        raise NotImplementedError

    def _loss(self, output: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError

    def _network(self) -> Any:
        widths = self._widths()
        return networks.BoundedChainzRule(self._columns.width, widths, self._head(widths[-1]), self.dreg)

    def _held_out(self, targets: Tensor, generator: torch.Generator) -> Tensor:
        """A mask. It takes its share of each class, and never a class's last row."""
        classes = torch.zeros(len(targets)) if targets.is_floating_point() else targets
        order = torch.randperm(len(targets), generator=generator)
        order = order[classes[order].argsort(stable=True)]
        shares = (torch.arange(len(targets) + 1, dtype=torch.float64) * self.validation_fraction).floor()
        first_of_class = classes[order].diff(prepend=classes.new_tensor([-1])) != 0
        return ((shares.diff() > 0) & ~first_of_class)[order.argsort()]

    def _rows(self, X: Any) -> Tensor:
        table = as_table(X)
        validate_data(self, X, reset=False, skip_check_array=True)
        return torch.from_numpy(self._columns.encode(table))

    def _labelled(self, X: Any, y: Any) -> tuple[Tensor, Tensor]:
        rows, targets = self._rows(X), self._targets(y)
        check_consistent_length(rows, targets)
        return rows, targets

    def _outputs(self, X: Any) -> Tensor:
        check_is_fitted(self)
        return networks.outputs(self.network_, self._rows(X))

    def _learning_rate(self) -> float:
        if self.learning_rate != "auto":
            return float(self.learning_rate)
        # Adam moves every weight alike, so a step's effect grows with a layer's inputs and with the depth.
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
            self._check_number("learning_rate", zero=False)
        self._check_number("validation_fraction", zero=False, below=1)

    def _check_number(self, name: str, *, zero: bool = True, below: float = math.inf) -> None:
        value = getattr(self, name)
        check_scalar(value, name, numbers.Real)
        if not (0 < value < below or (zero and value == 0)):
            raise ValueError(
                f"{name} must be {'0 or more' if zero else 'above 0'}, and below {below}; got {value}"
            )
