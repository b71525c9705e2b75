"""Training. `pretrain` is the `tilefuse train` command; `train` takes the same steps with no run folder."""

from tilefuse.training.recipe import Recipe
from tilefuse.training.step import shuffled_batches, train

__all__ = ["Recipe", "shuffled_batches", "train"]
