"""`pretrain` and `train`: a `Trainer` in one call."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from tilefuse.methods.base import Batch, Method
from tilefuse.methods.settings import Settings
from tilefuse.training.recipe import Recipe
from tilefuse.training.state import Summary
from tilefuse.training.trainer import Trainer


def pretrain(
    method: str | Settings | Method,
    data: Any,
    out: str | os.PathLike[str],
    *,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | torch.device = "auto",
    precision: str = "auto",
    workers: int | None = None,
    checkpoint_seconds: float | None = None,
    quiet: bool = False,
    **options: Any,
) -> Summary:
    """`Trainer(method, ...).fit(data, out, ...)`, which describe the arguments and the errors.

    `options` are `Trainer`'s other arguments, such as `init` and `cache`.

    Example:
        >>> import torch
        >>> from tilefuse.training import pretrain
        >>> images = torch.rand(8, 3, 32, 32)  # or a path, or a Dataset
        >>> pretrain("simclr", images, "run", steps=2, settings={"batch_size": 4}, quiet=True).steps
        2
    """
    trainer = Trainer(
        method,
        preset=preset,
        settings=settings,
        epochs=epochs,
        steps=steps,
        minutes=minutes,
        seed=seed,
        device=device,
        precision=precision,
        workers=workers,
        checkpoint_seconds=checkpoint_seconds,
        quiet=quiet,
        **options,
    )
    return trainer.fit(data, out, resume=resume, overwrite=overwrite)


def train(
    method: Method, batches: Iterable[Batch], recipe: Recipe, generator: torch.Generator
) -> Iterator[float]:
    """`Trainer(method).iterate(batches, recipe, generator)`: takes a step for each loss that it yields.

    Example:
        >>> import torch
        >>> from tilefuse.methods import Method
        >>> from tilefuse.training import Recipe, shuffled_batches, train
        >>> class Regression(Method):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.encoder = torch.nn.Linear(3, 1)
        ...     def forward(self, x, y):
        ...         return (self.encoder(x)[:, 0] - y).square().mean()
        >>> x, generator = torch.randn(64, 3), torch.Generator().manual_seed(0)
        >>> batches = shuffled_batches((x, x.sum(1)), 16, generator)
        >>> losses = list(train(Regression(), batches, Recipe(steps=100, learning_rate=0.1), generator))
        >>> losses[-1] < 0.01 * losses[0]
        True
    """
    return Trainer(method).iterate(batches, recipe, generator)
