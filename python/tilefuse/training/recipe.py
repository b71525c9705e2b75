"""The optimizer and its schedules."""

import math
from dataclasses import KW_ONLY, dataclass, fields
from typing import Self

from tilefuse.methods.settings import DECAYED, LR_SCHEDULES, OPTIMIZERS, Settings
from tilefuse.utils.checks import check_choice, check_integer


@dataclass(frozen=True)
class Recipe:
    """An optimizer and its schedules: a linear warm-up of the learning rate, then its decay.

    The trust ratio of LARS (You et al., 2017, "Large Batch Training of Convolutional Networks") applies to
    the parameters that get weight decay.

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
        freeze_encoder: the fraction of the run in which the method's `encoder` is frozen. Then it warms up.
        encoder_lr_scale: the learning rate of the encoder's last block, relative to the other parameters'.
        layer_decay: the learning rate of each of the encoder's blocks, relative to the next one's.
        extended_at: the fraction of the run that was done when it was extended. A warm-up begins there.
        lr_schedule: what follows the warm-up: "cosine", "step" or "constant".
        lr_steps: for "step": when the rate first drops, and the time between drops, as fractions of the run.
        lr_gamma: for "step": each drop multiplies the rate by this.
        patch_embed_lr_scale: multiplies the learning rate of a ViT's patch embedding.
        nesterov: whether SGD's momentum is Nesterov's.
        weight_decay_on: "matrices"; "embeddings", which adds tokens and positions; or "all".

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
    freeze_encoder: float = 0.0
    encoder_lr_scale: float = 1.0
    layer_decay: float = 1.0
    extended_at: float = 0.0
    lr_schedule: str = "cosine"
    lr_steps: tuple[float, float] = (0.6, 0.2)
    lr_gamma: float = 0.1
    patch_embed_lr_scale: float = 1.0
    nesterov: bool = False
    weight_decay_on: str = "matrices"

    def __post_init__(self) -> None:
        if self.steps is not None:
            check_integer("steps", self.steps, least=1)
        check_choice("optimizer", self.optimizer, OPTIMIZERS)
        check_choice("lr_schedule", self.lr_schedule, LR_SCHEDULES)
        check_choice("weight_decay_on", self.weight_decay_on, DECAYED)
        if not 0 <= self.warmup <= 1:
            raise ValueError(f"warmup must be a fraction of the steps, from 0 to 1; got {self.warmup}")
        if self.max_gradient_norm is not None and not self.max_gradient_norm > 0:
            raise ValueError(f"max_gradient_norm must be above 0, or None; got {self.max_gradient_norm}")

    @classmethod
    def from_settings(cls, settings: Settings, steps: int | None) -> Self:
        """The optimizer and the schedules of a method's settings, over `steps`."""
        names = [x.name for x in fields(cls) if x.name not in ("steps", "extended_at")]
        return cls(steps, **{name: getattr(settings, name) for name in names})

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
        elif self.lr_schedule == "cosine":
            rate = _cosine(self.learning_rate, self.final_learning_rate, now - warmup, end - warmup)
        elif self.lr_schedule == "step":
            first, interval = self.lr_steps
            drops = 1 + math.floor(round((now / end - first) / interval, 9))
            rate = self.learning_rate * self.lr_gamma ** max(drops, 0)
        else:
            rate = self.learning_rate
        if self.extended_at:
            rate *= _ramp((now + increment) / end - self.extended_at, self.warmup * (1 - self.extended_at))
        if self.final_weight_decay is None:
            return rate, self.weight_decay
        return rate, _cosine(self.weight_decay, self.final_weight_decay, now, end)

    def encoder_factor(self, step: int, progress: float = 0.0) -> float:
        """Multiplies the encoder's learning rates: 0 while it is frozen, then a linear warm-up to 1."""
        start, end = (
            (progress, progress) if self.steps is None else (step / self.steps, (step + 1) / self.steps)
        )
        if not self.freeze_encoder or self.extended_at:
            return 1.0
        return 0.0 if start < self.freeze_encoder else _ramp(end - self.freeze_encoder, self.warmup)


def _ramp(elapsed: float, length: float) -> float:
    return min(max(elapsed, 0) / length, 1.0) if length else 1.0


def _cosine(first: float, last: float, now: float, end: float) -> float:
    return last + (first - last) * (1 + math.cos(math.pi * now / end)) / 2
