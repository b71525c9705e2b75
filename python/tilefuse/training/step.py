"""One optimizer step of a method."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tilefuse.methods.base import Batch, Method
from tilefuse.training.recipe import Recipe, create_optimizer


class TrainStep:
    """Call `begin`, `backward`, `clip` and `update`, in that order. None of them waits for a GPU."""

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
        self.replica = method if replica is None else replica  # the method inside DDP, on several ranks
        self.optimizer = create_optimizer(method, recipe)
        self.parameters = [x for x in method.parameters() if x.requires_grad]

    def begin(self, step: int, progress: float) -> None:
        """Clears the gradients, and sets everything that follows a schedule."""
        if not self.method.training:  # the caller may evaluate between steps
            self.method.train()
        self.optimizer.zero_grad()
        matrices, others = self.optimizer.param_groups
        matrices["lr"], matrices["weight_decay"] = self.recipe.schedule(step, progress)
        others["lr"] = matrices["lr"]
        self.method.before_step(progress)

    def backward(self, batch: Batch, generator: torch.Generator) -> Tensor:
        """Makes the views, runs the forward and backward passes, and returns the loss."""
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
        """Clips the gradients if the recipe has a limit. Returns their norm before clipping."""
        norm = nn.utils.get_total_norm([x.grad for x in self.parameters if x.grad is not None])
        if self.recipe.max_gradient_norm is not None:
            nn.utils.clip_grads_with_norm_(self.parameters, self.recipe.max_gradient_norm, norm)
        return norm

    def update(self) -> None:
        """Steps the optimizer, then lets the method update its teacher or queue."""
        if self.scaler is None:
            self.optimizer.step()
        else:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        self.method.after_step()
