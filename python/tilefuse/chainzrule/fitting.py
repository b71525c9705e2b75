"""Training by epochs, with early stopping, on the library's one training step."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tilefuse.chainzrule.networks import outputs
from tilefuse.methods.base import Batch, Method
from tilefuse.ops.ema_update import ema_update_
from tilefuse.training import Recipe, shuffled_batches, train

Loss = Callable[[Tensor, Tensor], Tensor]
_LEAST_GAIN = 1e-4  # in the validation loss, to count against the patience
_BLOWN_UP = 10  # times the untrained network's loss
_MOMENTUM = 0.95  # of the weights' average


@dataclass(frozen=True)
class Schedule:
    learning_rate: float
    weight_decay: float
    batch_size: int
    max_epochs: int
    patience: int


@dataclass
class History:
    """A loss for each epoch. The training losses include the penalty."""

    training: list[float] = field(default_factory=list)
    validation: list[float] = field(default_factory=list)
    best_epoch: int = 0


class _Supervised(Method):
    def __init__(self, network: Any, loss: Loss, generator: torch.Generator) -> None:
        super().__init__()
        self.network, self.loss, self.generator = network, loss, generator

    def forward(self, rows: Tensor, targets: Tensor) -> Tensor:
        strength = self.network.gradient_penalty
        if strength:
            rows.requires_grad_()
        output, penalty = self.network.penalised(rows, self.generator)
        loss = self.loss(output, targets)
        if strength:
            (grad,) = torch.autograd.grad(loss, rows, create_graph=True)  # each sample's own, over len(rows)
            penalty = penalty + strength * len(rows) * grad.square().sum()
        return loss + penalty


def fit_network(
    network: Any,
    loss: Loss,
    training: Batch,
    validation: Batch | None,
    schedule: Schedule,
    generator: torch.Generator,
) -> History:
    """Trains a copy, while `network` follows as the running average of its weights.

    `network` is left at the epoch with the least validation loss, or with no validation at the last.
    """

    def loss_on(part: Batch) -> float:
        return loss(outputs(network, part[0]), part[1]).item()

    untrained = loss_on(training)
    history, best, waited = History(), None, 0
    for epoch, training_loss in enumerate(_epochs(network, loss, training, schedule, generator), start=1):
        history.training.append(training_loss)
        if validation is None:
            history.best_epoch = epoch
            continue
        score, least = loss_on(validation), min(history.validation, default=math.inf)
        history.validation.append(score)
        if score < least:
            best, history.best_epoch = copy.deepcopy(network.state_dict()), epoch
        waited = 0 if score < least - _LEAST_GAIN else waited + 1
        if waited >= schedule.patience:
            break
    if best is not None:
        network.load_state_dict(best)
    if not (trained := loss_on(training)) <= _BLOWN_UP * max(untrained, 1):
        raise _diverged(network, schedule, f"the loss rose from {untrained:.3g} to {trained:.3g}")
    return history


def _epochs(
    network: Any, loss: Loss, training: Batch, schedule: Schedule, generator: torch.Generator
) -> Iterator[float]:
    batch_size = min(schedule.batch_size, len(training[0]))
    steps = len(training[0]) // batch_size
    recipe = Recipe(
        steps * schedule.max_epochs,
        schedule.learning_rate,
        schedule.weight_decay,
        warmup=0,
        max_gradient_norm=1.0,
        final_learning_rate=schedule.learning_rate,
    )
    method = _Supervised(copy.deepcopy(network), loss, generator)
    averages, parameters = list(network.parameters()), list(method.parameters())
    total = 0.0
    try:
        batches = shuffled_batches(training, batch_size, generator)
        for step, value in enumerate(train(method, batches, recipe, generator)):
            ema_update_(
                averages, parameters, min(_MOMENTUM, step / (step + 4))
            )  # the start is soon forgotten
            total += value
            if (step + 1) % steps == 0:
                yield total / steps
                total = 0.0
    except FloatingPointError:
        raise _diverged(network, schedule, "the loss overflowed") from None


def _diverged(network: Any, schedule: Schedule, symptom: str) -> FloatingPointError:
    causes = f"learning_rate={schedule.learning_rate:g} is too high for {len(network.layers)} hidden layers"
    if network.dreg == 0:
        causes += " with dreg=0"
    for name, value in (("dreg", network.dreg), ("weight_decay", schedule.weight_decay)):
        if value > 1:
            causes += f", or {name}={value:g} is"
    return FloatingPointError(f"training diverged: {symptom}. The inputs are bounded, so {causes}.")
