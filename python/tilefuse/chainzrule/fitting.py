"""Trains an estimator's network by epochs, with an EMA of the weights and early stopping."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tilefuse.chainzrule.networks import batched_forward
from tilefuse.methods.base import Batch, Method
from tilefuse.ops.ema_update import ema_update_
from tilefuse.training import Recipe, shuffled_batches, train

Loss = Callable[..., Tensor]  # of the output, the targets and, if a split has them, the weights
_MIN_DELTA = 1e-4  # a smaller drop in the validation loss does not reset the patience
_DIVERGENCE_FACTOR = 10  # training has diverged if its loss ends above this multiple of the initial loss
_EMA_MOMENTUM = 0.95


@dataclass(frozen=True)
class FitConfig:
    learning_rate: float
    weight_decay: float
    batch_size: int
    max_epochs: int
    patience: int


@dataclass
class History:
    """The loss of each epoch. Training losses include the penalty; `best_epoch` counts from 1."""

    training: list[float] = field(default_factory=list)
    validation: list[float] = field(default_factory=list)
    best_epoch: int = 0


class _Supervised(Method):
    def __init__(self, network: Any, loss: Loss, generator: torch.Generator) -> None:
        super().__init__()
        self.network, self.loss, self.generator = network, loss, generator

    def forward(self, rows: Tensor, *targets: Tensor) -> Tensor:
        strength = self.network.gradient_penalty
        if strength:
            rows.requires_grad_()
        output, penalty = self.network.forward_with_penalty(rows, self.generator)
        loss = self.loss(output, *targets)
        if strength:
            # The loss is a mean, so grad[i] = (d loss_i / d x_i) / B.
            (grad,) = torch.autograd.grad(loss, rows, create_graph=True)
            penalty = penalty + strength * len(rows) * grad.square().sum()
        return loss + penalty


def fit_network(
    network: Any,
    loss: Loss,
    training: Batch,
    validation: Batch | None,
    config: FitConfig,
    generator: torch.Generator,
) -> History:
    """Trains a copy of `network`, and updates `network` in place as the EMA of that copy.

    On return `network` has the weights of the epoch with the lowest validation loss, or those of the last
    epoch if `validation` is None.
    """

    def evaluate(split: Batch) -> float:
        return loss(batched_forward(network, split[0]), *split[1:]).item()

    initial_loss = evaluate(training)
    history, best_state, bad_epochs = History(), None, 0
    for epoch, training_loss in enumerate(_train_epochs(network, loss, training, config, generator), start=1):
        history.training.append(training_loss)
        if validation is None:
            history.best_epoch = epoch
            continue
        val_loss, best_loss = evaluate(validation), min(history.validation, default=math.inf)
        history.validation.append(val_loss)
        if val_loss < best_loss:
            best_state, history.best_epoch = copy.deepcopy(network.state_dict()), epoch
        bad_epochs = 0 if val_loss < best_loss - _MIN_DELTA else bad_epochs + 1
        if bad_epochs >= config.patience:
            break
    if best_state is not None:
        network.load_state_dict(best_state)
    if not (final_loss := evaluate(training)) <= _DIVERGENCE_FACTOR * max(initial_loss, 1):
        raise _divergence_error(network, config, f"the loss rose from {initial_loss:.3g} to {final_loss:.3g}")
    return history


def _train_epochs(
    network: Any, loss: Loss, training: Batch, config: FitConfig, generator: torch.Generator
) -> Iterator[float]:
    """Yields the mean training loss after each epoch."""
    batch_size = min(config.batch_size, len(training[0]))
    steps_per_epoch = len(training[0]) // batch_size
    recipe = Recipe(
        steps_per_epoch * config.max_epochs,
        config.learning_rate,
        config.weight_decay,
        warmup=0,
        max_gradient_norm=1.0,
        final_learning_rate=config.learning_rate,
    )
    method = _Supervised(copy.deepcopy(network), loss, generator)
    ema_parameters, parameters = list(network.parameters()), list(method.parameters())
    total = 0.0
    try:
        batches = shuffled_batches(training, batch_size, generator)
        for step, value in enumerate(train(method, batches, recipe, generator)):
            # The momentum warms up from 0, so that the initial weights do not linger in the average.
            ema_update_(ema_parameters, parameters, min(_EMA_MOMENTUM, step / (step + 4)))
            total += value
            if (step + 1) % steps_per_epoch == 0:
                yield total / steps_per_epoch
                total = 0.0
    except FloatingPointError:
        raise _divergence_error(network, config, "the loss overflowed") from None


def _divergence_error(network: Any, config: FitConfig, symptom: str) -> FloatingPointError:
    causes = f"learning_rate={config.learning_rate:g} is too high for {len(network.layers)} hidden layers"
    if network.dreg == 0:
        causes += " with dreg=0"
    for name, value in (("dreg", network.dreg), ("weight_decay", config.weight_decay)):
        if value > 1:
            causes += f", or {name}={value:g} is too high"
    return FloatingPointError(f"training diverged: {symptom}. The inputs are bounded, so {causes}.")
