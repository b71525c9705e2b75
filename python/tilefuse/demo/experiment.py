"""The context that each experiment runs in, and the types of its results."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from matplotlib.axes import Axes
from rich.progress import Progress

from tilefuse.methods.base import Batch, Method
from tilefuse.training import Recipe, train


@dataclass(frozen=True)
class Context:
    seed: int
    scale: float  # multiplies the training steps
    split: str  # the split to score on
    progress: Progress

    def generator(self) -> torch.Generator:
        """A freshly seeded generator, so that the compared models get the same random draws."""
        return torch.Generator().manual_seed(self.seed)

    def fit(
        self, name: str, method: Method, batches: Callable[[torch.Generator], Iterable[Batch]], recipe: Recipe
    ) -> None:
        """Trains under a progress bar, and leaves the method in evaluation mode."""
        assert recipe.steps is not None
        recipe = dataclasses.replace(recipe, steps=math.ceil(recipe.steps * self.scale))
        generator = self.generator()
        bar = self.progress.add_task(name, total=recipe.steps, loss=math.nan)
        for loss in train(method, batches(generator), recipe, generator):
            self.progress.update(bar, advance=1, loss=loss)
        method.eval()


@dataclass(frozen=True)
class Comparison:
    """One metric of the trained model, which is first in `values`, and of its baselines."""

    measure: str
    values: dict[str, float]
    form: str  # a str.format template
    higher_is_better: bool

    def best(self) -> set[str]:
        """The names with the best value after formatting, so a difference too small to print is a tie."""
        top = (max if self.higher_is_better else min)(self.values.values())
        return {
            name for name, value in self.values.items() if self.form.format(value) == self.form.format(top)
        }


@dataclass(frozen=True)
class Timing:
    """The time of an op's forward and backward pass, and that of its fastest baseline."""

    op: str
    case: str
    seconds: float
    peer_seconds: float

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds


@dataclass(frozen=True)
class Outcome:
    title: str
    comparisons: list[Comparison]  # the figure shows the first
    caption: str  # of the panel that `draw` fills
    draw: Callable[[Axes], None]
