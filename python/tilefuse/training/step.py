"""One optimizer step of a method."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tilefuse.methods.base import Batch, Method
from tilefuse.methods.common import without_gradients
from tilefuse.training.convolutions import keep_thin_inputs_channels_first
from tilefuse.training.lars import LARS
from tilefuse.training.optimizer import create_optimizer
from tilefuse.training.recipe import Recipe
from tilefuse.utils.private_apis import foreach_norm

ForwardBackward = Callable[[Callable[..., Tensor], Batch], Tensor]  # (replica, views) -> loss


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
        keep_thin_inputs_channels_first(method)
        self.optimizer = create_optimizer(method, recipe)
        self.parameters = [x for x in method.parameters() if x.requires_grad]
        self.micro_batches = 1  # whose gradients are accumulated
        self.forward_backward: ForwardBackward = self._forward_backward  # compilation and CUDA graphs wrap it
        self.reuse_norms = True  # False if the gradients may change between `clip` and `update`
        self.frozen: list[Tensor] = []  # the encoder's parameters, while only the heads train
        self._is_first = True

    def begin(self, step: int, progress: float) -> None:
        """Clears the gradients, and sets everything that follows a schedule."""
        if not self.method.training:  # the caller may evaluate between steps
            self.method.train()
        self.optimizer.zero_grad()
        rate, decay = self.recipe.schedule(step, progress)
        groups = self.optimizer.param_groups
        has_heads = groups[0]["params"] or groups[1]["params"]
        factor = self.recipe.encoder_factor(step, progress) if has_heads else 1.0
        self.frozen = [] if factor else [x for group in groups[2:] for x in group["params"]]
        for group in groups:
            group["lr"] = rate if group["encoder_scale"] is None else rate * factor * group["encoder_scale"]
            if group["matrices"]:
                group["weight_decay"] = decay
        self.method.before_step(progress)

    def backward(self, batch: Batch, generator: torch.Generator) -> Tensor:
        """Makes the views, runs the forward and backward passes, and returns the loss."""
        # The first step is a whole one, so that a batch that will not fit fails at once.
        first, self._is_first = self._is_first, False
        with without_gradients(self.frozen, compute=first):
            if self.micro_batches == 1:
                loss = self.forward_backward(self.replica, self._views(batch, generator))
            else:
                loss = self._accumulate(batch, generator)
        if self.scaler is not None:
            self.scaler.unscale_(self.optimizer)
        return loss

    def clip(self) -> Tensor:
        """Clips the gradients if the recipe has a limit. Returns their norm before clipping."""
        if not (trained := [x for x in self.parameters if x.grad is not None]):
            return self.parameters[0].new_zeros(())
        norms = foreach_norm([x.grad for x in trained])
        norm = torch.linalg.vector_norm(torch.stack(norms))
        if self.recipe.max_gradient_norm is not None:
            nn.utils.clip_grads_with_norm_(trained, self.recipe.max_gradient_norm, norm)
        elif isinstance(self.optimizer, LARS) and self.reuse_norms:
            self.optimizer.gradient_norms = dict(zip(trained, norms, strict=True))
        return norm

    def update(self) -> None:
        """Steps the optimizer, then lets the method update its teacher or queue."""
        if self.scaler is None:
            self.optimizer.step()
        else:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        self.method.after_step()

    def _views(self, batch: Batch, generator: torch.Generator) -> Batch:
        self.method.view_dtype = self.view_dtype
        try:
            return self.method.views(batch, generator)
        finally:
            self.method.view_dtype = None  # other callers of `views` are not under autocast

    def _forward_backward(self, replica: Callable[..., Tensor], views: Batch) -> Tensor:
        with self.autocast():
            return self.method.backward(replica, views, self.scaler)

    def _accumulate(self, batch: Batch, generator: torch.Generator) -> Tensor:
        """Sums the micro-batches' gradients, each weighted by its size. Ranks synchronise in the last one."""
        losses: list[Tensor] = []
        no_sync = getattr(self.replica, "no_sync", contextlib.nullcontext)
        for part in zip(*(x.tensor_split(self.micro_batches) for x in batch), strict=True):
            weighted = functools.partial(self._weighted_loss, len(part[0]) / len(batch[0]))
            with contextlib.nullcontext() if len(losses) == self.micro_batches - 1 else no_sync():
                losses.append(self.forward_backward(weighted, self._views(part, generator)))
        return torch.stack(losses).sum()

    def _weighted_loss(self, weight: float, *args: Any, **kwargs: Any) -> Tensor:
        return weight * self.replica(*args, **kwargs)
