"""ReLU baselines that use the estimators' preprocessing, training loop and early stopping."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from tilefuse.chainzrule.base import PAPER, NetworkEstimator
from tilefuse.chainzrule.estimators import ChainzRuleRegressor, _Classifier
from tilefuse.chainzrule.ordinal import OrdinalHead
from tilefuse.chainzrule.perceptron import Perceptron


class _MLP(NetworkEstimator):
    """The paper's single network, with ReLU activations.

    Args:
        dreg: The weight of the Jacobian penalty. It is off by default.
        dropout: The dropout probability after each hidden layer.
        spectral_norm: Whether to divide each hidden weight matrix by its largest singular value.
        gradient_penalty: The weight of the mean of ||d loss_i / d x_i||².

    The other arguments are those of `ChainzRuleClassifier`.
    """

    def __init__(
        self,
        hidden_layer_sizes: Sequence[int] = (64, 64),
        *,
        dreg: float = 0.0,
        dropout: float = 0.0,
        spectral_norm: bool = False,
        gradient_penalty: float = 0.0,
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
        super().__init__(
            hidden_layer_sizes,
            **PAPER,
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
        self.dropout, self.spectral_norm, self.gradient_penalty = dropout, spectral_norm, gradient_penalty

    def _build_network(self, members: int = 1) -> Perceptron:
        widths = self._widths()
        regularisers = {x: getattr(self, x) for x in ("dreg", "dropout", "spectral_norm", "gradient_penalty")}
        return Perceptron(self._columns.width, widths, self._build_head(widths[-1]), **regularisers)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        self._check_number("dropout", below=1)
        self._check_number("gradient_penalty")


class MLPClassifier(_MLP, _Classifier):
    pass


class MLPRegressor(_MLP, ChainzRuleRegressor):
    pass


class MLPOrdinalClassifier(MLPClassifier):
    """`MLPClassifier` with an `OrdinalHead`. The classes are ranked in sorted order."""

    def _build_head(self, width: int) -> nn.Module:
        return OrdinalHead(width, len(self.classes_), device="meta")
