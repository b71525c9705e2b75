"""Training. `Trainer` has the one loop; `pretrain` and `train` are short ways to call it."""

from tilefuse.training.batches import shuffled_batches
from tilefuse.training.callbacks import Callback
from tilefuse.training.functions import pretrain, train
from tilefuse.training.recipe import Recipe
from tilefuse.training.state import Summary, TrainerState
from tilefuse.training.trainer import Trainer

__all__ = [
    "Callback",
    "Recipe",
    "Summary",
    "Trainer",
    "TrainerState",
    "pretrain",
    "shuffled_batches",
    "train",
]
