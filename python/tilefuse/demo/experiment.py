"""What an experiment is given, and the results that the tables and the picture show."""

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
class Setting:
    seed: int
    scale: float  # multiplies the training steps
    part: str  # of the data, on which to score
    progress: Progress

    def generator(self) -> torch.Generator:
        """A new generator with the same numbers each time, so that rivals meet the same draws."""
        return torch.Generator().manual_seed(self.seed)

    def fit(
        self, name: str, method: Method, batches: Callable[[torch.Generator], Iterable[Batch]], recipe: Recipe
    ) -> None:
        """Trains under a progress bar, and leaves the method in evaluation mode."""
        recipe = dataclasses.replace(recipe, steps=math.ceil(recipe.steps * self.scale))
        generator = self.generator()
        bar = self.progress.add_task(name, total=recipe.steps, loss=math.nan)
        for loss in train(method, batches(generator), recipe, generator):
            self.progress.update(bar, advance=1, loss=loss)
        method.eval()


@dataclass(frozen=True)
class Comparison:
    """One measure of the trained model, which comes first in `values`, and of its baselines."""

    measure: str
    values: dict[str, float]
    form: str  # how a value is written, for str.format
    higher_is_better: bool

    def best(self) -> set[str]:
        """The names with the best value, as written: a difference too small to print is a tie."""
        top = (max if self.higher_is_better else min)(self.values.values())
        return {
            name for name, value in self.values.items() if self.form.format(value) == self.form.format(top)
        }


@dataclass(frozen=True)
class Timing:
    """An op's forward and backward pass, beside the fastest of its peers."""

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
    comparisons: list[Comparison]  # the picture shows the first
    caption: str  # of the drawing
    draw: Callable[[Axes], None]
