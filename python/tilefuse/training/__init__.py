"""Training. `pretrain` is the `tilefuse train` command; `train` takes the same steps with no run folder."""

from tilefuse.training.recipe import Recipe
from tilefuse.training.run import Summary, pretrain
from tilefuse.training.step import shuffled_batches, train

__all__ = ["Recipe", "Summary", "pretrain", "shuffled_batches", "train"]
