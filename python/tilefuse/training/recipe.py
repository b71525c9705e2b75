"""The optimizer and its schedules."""

import math
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Self

import torch
from torch import nn

from tilefuse.methods.settings import OPTIMIZERS, Settings
from tilefuse.utils.checks import check_choice, check_integer


@dataclass(frozen=True)
class Recipe:
    """The learning rate rises over the `warmup` share of the steps, then falls as a cosine.

    The weight decay is constant, or follows a cosine to `final_weight_decay`. `betas` are AdamW's, and
    `momentum` is that of SGD and LARS.
    """

    steps: int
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
        check_integer("steps", self.steps, least=1)
        check_choice("optimizer", self.optimizer, OPTIMIZERS)
        if not 0 <= self.warmup <= 1:
            raise ValueError(f"warmup must be a share of the steps, from 0 to 1; got {self.warmup}")
        if self.max_gradient_norm is not None and not self.max_gradient_norm > 0:
            raise ValueError(f"max_gradient_norm must be above 0, or None; got {self.max_gradient_norm}")

    @classmethod
    def from_settings(cls, settings: Settings, steps: int) -> Self:
        """The optimizer and the schedules of a method's settings, over `steps`."""
        return cls(steps, **{x.name: getattr(settings, x.name) for x in fields(cls) if x.name != "steps"})

    def learning_rate_at(self, step: int) -> float:
        rise = math.ceil(self.warmup * self.steps)
        if step < rise:
            return self.learning_rate * (step + 1) / rise
        return _cosine(self.learning_rate, self.final_learning_rate, step - rise, self.steps - rise)

    def weight_decay_at(self, step: int) -> float:
        if self.final_weight_decay is None:
            return self.weight_decay
        return _cosine(self.weight_decay, self.final_weight_decay, step, self.steps)


def _cosine(first: float, last: float, step: int, steps: int) -> float:
    return last + (first - last) * (1 + math.cos(math.pi * step / steps)) / 2


def create_optimizer(module: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    """Its first group holds the weight matrices, which alone decay and, under LARS, adapt their rates.

    Its second holds the biases, norms' gains, position tables and cubics.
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
    from timm.optim import Lars

    groups[0]["always_adapt"] = True  # also with no weight decay
    return Lars(groups, recipe.learning_rate, recipe.momentum)
