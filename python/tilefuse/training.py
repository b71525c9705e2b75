"""The training loop that every method shares."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tilefuse.methods.base import Batch, Method
from tilefuse.ops import checks


@dataclass(frozen=True)
class Recipe:
    """AdamW. The learning rate rises over the `warmup` share of the steps, then falls as a cosine."""

    steps: int
    learning_rate: float
    weight_decay: float = 0.05
    warmup: float = 0.05
    max_gradient_norm: float | None = None

    def __post_init__(self) -> None:
        checks.whole_number("steps", self.steps, least=1)

    def learning_rate_at(self, step: int) -> float:
        rise = math.ceil(self.warmup * self.steps)
        if step < rise:
            return self.learning_rate * (step + 1) / rise
        return self.learning_rate * (1 + math.cos(math.pi * (step - rise) / (self.steps - rise))) / 2


def train(
    method: Method, batches: Iterable[Batch], recipe: Recipe, generator: torch.Generator
) -> Iterator[float]:
    """Takes one step for each loss that is asked of it: `losses = list(train(...))` runs the whole recipe.

    A loss that is not finite raises FloatingPointError before it reaches the parameters.
    """
    optimizer = _optimizer(method, recipe)
    stream = iter(batches)
    for step in range(recipe.steps):
        batch = next(stream, None)
        if batch is None:
            raise ValueError(f"the batches ran out after {step} of {recipe.steps} steps")
        if not method.training:  # the caller may evaluate between steps
            method.train()
        loss = method(*method.views(batch, generator))
        value = loss.item()
        if not math.isfinite(value):
            raise FloatingPointError(f"{type(method).__name__}'s loss is {value} at step {step + 1}")

        optimizer.zero_grad()
        loss.backward()
        if recipe.max_gradient_norm is not None:
            nn.utils.clip_grad_norm_(method.parameters(), recipe.max_gradient_norm)
        for group in optimizer.param_groups:
            group["lr"] = recipe.learning_rate_at(step)
        optimizer.step()
        yield value


def shuffled_batches(data: Batch, batch_size: int, generator: torch.Generator) -> Iterator[Batch]:
    """Whole batches of the tensors' rows without end, in a new order each epoch."""
    checks.whole_number("batch_size", batch_size, least=1)
    count = len(data[0])
    if any(len(tensor) != count for tensor in data):
        raise ValueError(f"the tensors must have equally many rows; got {[len(tensor) for tensor in data]}")
    if batch_size > count:
        raise ValueError(f"batch_size is {batch_size}, but there are only {count} samples")
    while True:
        order = torch.randperm(count, generator=generator, device=generator.device)
        for rows in order[: count - count % batch_size].split(batch_size):
            yield tuple(tensor[rows] for tensor in data)


def _optimizer(method: Method, recipe: Recipe) -> torch.optim.Optimizer:
    # Only weight matrices decay: not biases, norms' gains, position tables or cubics.
    decayed: list[nn.Parameter] = []
    others: list[nn.Parameter] = []
    for name, parameter in method.named_parameters():
        (decayed if name.endswith("weight") and parameter.ndim > 1 else others).append(parameter)
    groups: list[dict[str, Any]] = [{"params": decayed}, {"params": others, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True)
