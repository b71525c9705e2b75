"""The training step that every method and every caller shares."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tilefuse.methods.base import Batch, Method
from tilefuse.training.recipe import Recipe, create_optimizer
from tilefuse.utils.checks import check_integer


class Learner:
    """A method with its optimizer. A step is `backward` and then `update`; neither waits for the device."""

    def __init__(
        self,
        method: Method,
        recipe: Recipe,
        *,
        replica: Callable[..., Tensor] | None = None,
        autocast: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
        scaler: torch.amp.GradScaler | None = None,
        view_dtype: torch.dtype | None = None,
    ) -> None:
        self.method, self.recipe, self.autocast, self.scaler = method, recipe, autocast, scaler
        self.view_dtype = view_dtype  # see `Method.view_dtype`
        self.replica = method if replica is None else replica
        self.optimizer = create_optimizer(method, recipe)
        self.parameters = [x for x in method.parameters() if x.requires_grad]

    def backward(self, batch: Batch, generator: torch.Generator, position: int) -> Tensor:
        """Sets the gradients and returns the loss. `position` is the step's place in the recipe."""
        if not self.method.training:  # the caller may evaluate between steps
            self.method.train()
        self.optimizer.zero_grad()
        self.method.before_step(position / self.recipe.steps)
        self.method.view_dtype = self.view_dtype
        try:
            views = self.method.views(batch, generator)
        finally:
            self.method.view_dtype = None  # other callers of `views` are not under autocast
        with self.autocast():
            loss = self.method.backward(self.replica, views, self.scaler)
        if self.scaler is not None:
            self.scaler.unscale_(self.optimizer)
        return loss

    def clip(self) -> Tensor:
        """Returns the gradients' norm, and then brings it within the recipe's limit."""
        norm = nn.utils.get_total_norm([x.grad for x in self.parameters if x.grad is not None])
        if self.recipe.max_gradient_norm is not None:
            nn.utils.clip_grads_with_norm_(self.parameters, self.recipe.max_gradient_norm, norm)
        return norm

    def update(self, position: int) -> None:
        matrices, others = self.optimizer.param_groups
        matrices["lr"] = others["lr"] = self.recipe.learning_rate_at(position)
        matrices["weight_decay"] = self.recipe.weight_decay_at(position)
        if self.scaler is None:
            self.optimizer.step()
        else:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        self.method.after_step()


def train(
    method: Method, batches: Iterable[Batch], recipe: Recipe, generator: torch.Generator
) -> Iterator[float]:
    """Takes one step for each loss that is asked of it: `losses = list(train(...))` runs the whole recipe.

    A loss that is not finite raises FloatingPointError before it reaches the parameters.
    """
    learner = Learner(method, recipe)
    stream = iter(batches)
    for step in range(recipe.steps):
        batch = next(stream, None)
        if batch is None:
            raise ValueError(f"the batches ran out after {step} of {recipe.steps} steps")
        loss = learner.backward(batch, generator, step).item()
        if not math.isfinite(loss):
            raise FloatingPointError(f"{type(method).__name__}'s loss is {loss} at step {step + 1}")
        if recipe.max_gradient_norm is not None:
            learner.clip()
        learner.update(step)
        yield loss


def shuffled_batches(data: Batch, batch_size: int, generator: torch.Generator) -> Iterator[Batch]:
    """Whole batches of the tensors' rows without end, in a new order each epoch."""
    check_integer("batch_size", batch_size, least=1)
    count = len(data[0])
    if any(len(tensor) != count for tensor in data):
        raise ValueError(f"the tensors must have equally many rows; got {[len(tensor) for tensor in data]}")
    if batch_size > count:
        raise ValueError(f"batch_size is {batch_size}, but there are only {count} samples")
    while True:
        order = torch.randperm(count, generator=generator, device=generator.device)
        for rows in order[: count - count % batch_size].split(batch_size):
            yield tuple(tensor[rows] for tensor in data)
