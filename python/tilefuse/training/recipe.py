"""The optimizer and its schedules."""

import math
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Self

import torch
from torch import nn

from tilefuse.methods.settings import OPTIMIZERS, Settings
from tilefuse.training.lars import LARS
from tilefuse.utils.checks import check_choice, check_integer


@dataclass(frozen=True)
class Recipe:
    """An optimizer and its schedules: a linear warm-up of the learning rate, then a cosine decay.

    Weight decay, and the trust ratio of LARS (You et al., 2017, "Large Batch Training of Convolutional
    Networks"), apply to weight matrices alone.

    Attributes:
        steps: the run's length. None in a run of so many minutes, whose schedules follow the clock.
        learning_rate: the highest rate, at the end of the warm-up.
        weight_decay: its value at the first step.
        warmup: the fraction of the run that the warm-up takes.
        max_gradient_norm: clips the gradients to this total norm.
        optimizer: "adamw", "sgd" or "lars".
        final_learning_rate: where the cosine ends.
        final_weight_decay: if given, the weight decay follows a cosine to this value.
        betas: AdamW's.
        momentum: SGD's and LARS's.

    Example:
        >>> from tilefuse.training import Recipe
        >>> recipe = Recipe(steps=100, learning_rate=0.5, warmup=0.2)
        >>> [recipe.learning_rate_at(step) for step in (9, 19, 60, 100)]
        [0.25, 0.5, 0.25, 0.0]
    """

    steps: int | None
    learning_rate: float
    weight_decay: float = 0.05
    warmup: float = 0.05
    max_gradient_norm: float | None = None
    _: KW_ONLY
    optimizer: str = "adamw"
    final_learning_rate: float = 0.0
    final_weight_decay: float | None = None
    betas: tuple[float, float] = (0.9, 0.999)
    momentum: float = 0.9

    def __post_init__(self) -> None:
        if self.steps is not None:
            check_integer("steps", self.steps, least=1)
        check_choice("optimizer", self.optimizer, OPTIMIZERS)
        if not 0 <= self.warmup <= 1:
            raise ValueError(f"warmup must be a fraction of the steps, from 0 to 1; got {self.warmup}")
        if self.max_gradient_norm is not None and not self.max_gradient_norm > 0:
            raise ValueError(f"max_gradient_norm must be above 0, or None; got {self.max_gradient_norm}")

    @classmethod
    def from_settings(cls, settings: Settings, steps: int | None) -> Self:
        """The optimizer and the schedules of a method's settings, over `steps`."""
        return cls(steps, **{x.name: getattr(settings, x.name) for x in fields(cls) if x.name != "steps"})

    def learning_rate_at(self, step: int) -> float:
        """The learning rate of the step with this index, counted from 0."""
        return self.schedule(step)[0]

    def weight_decay_at(self, step: int) -> float:
        """The weight decay of the step with this index, counted from 0."""
        return self.schedule(step)[1]

    def schedule(self, step: int, progress: float = 0.0) -> tuple[float, float]:
        """The learning rate and the weight decay at `step`, or at `progress` (0 to 1) if `steps` is None."""
        if self.steps is None:
            now, warmup, end, increment = progress, self.warmup, 1, 0
        else:  # counting the step itself, so that the first has a rate above 0
            now, warmup, end, increment = step, math.ceil(self.warmup * self.steps), self.steps, 1
        if now < warmup:
            rate = self.learning_rate * (now + increment) / warmup
        else:
            rate = _cosine(self.learning_rate, self.final_learning_rate, now - warmup, end - warmup)
        if self.final_weight_decay is None:
            return rate, self.weight_decay
        return rate, _cosine(self.weight_decay, self.final_weight_decay, now, end)


def _cosine(first: float, last: float, now: float, end: float) -> float:
    return last + (first - last) * (1 + math.cos(math.pi * now / end)) / 2


def create_optimizer(module: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    """The first parameter group has the weight matrices, which get weight decay and LARS's trust ratio.

    The second has the biases, normalisation gains, position embeddings and cubics' coefficients.
    """
    matrices: list[nn.Parameter] = []
    others: list[nn.Parameter] = []
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            (matrices if name.endswith("weight") and parameter.ndim > 1 else others).append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": matrices, "weight_decay": recipe.weight_decay},
        {"params": others, "weight_decay": 0.0},
    ]
    if recipe.optimizer == "adamw":
        return torch.optim.AdamW(groups, recipe.learning_rate, recipe.betas, fused=True)
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, recipe.learning_rate, recipe.momentum, foreach=True)
    groups[0]["adapt"] = True
    return LARS(groups, recipe.learning_rate, recipe.momentum)
