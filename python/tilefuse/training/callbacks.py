"""Hooks into the training loop."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilefuse.training.trainer import Trainer


class Callback:
    """Override the hooks that you need. They run on every rank, in the order of `Trainer`'s `callbacks`.

    A checkpoint does not hold a callback's state. `Trainer.iterate` never calls `on_log` or `on_checkpoint`.

    Example:
        >>> import torch
        >>> from tilefuse.training import Callback, Trainer
        >>> class LargestWeight(Callback):
        ...     def on_log(self, trainer, logs):
        ...         logs["largest_weight"] = max(x.abs().max().item() for x in trainer.method.parameters())
        >>> trainer = Trainer("rotation", steps=1, callbacks=[LargestWeight()], quiet=True)
        >>> summary = trainer.fit(torch.rand(4, 3, 32, 32), "run")
        >>> from pathlib import Path
        >>> "largest_weight" in Path("run/log.jsonl").read_text()
        True
    """

    def on_train_start(self, trainer: "Trainer") -> None:
        """After a checkpoint is restored, and before the first step. The run folder may not exist yet."""

    def on_before_optimizer_step(self, trainer: "Trainer") -> None:
        """The gradients are unscaled and clipped, and this step's learning rate is set."""

    def on_step_end(self, trainer: "Trainer") -> None:
        """The weights are updated, and `trainer.state.step` counts this step."""

    def on_log(self, trainer: "Trainer", logs: dict[str, float]) -> None:
        """At every tenth step and the last. What is added to `logs` goes to log.jsonl and the trackers."""

    def on_checkpoint(self, trainer: "Trainer", path: Path) -> None:
        """The checkpoint at `path` and the encoder are written. On several machines, only rank 0 has them."""

    def on_train_end(self, trainer: "Trainer") -> None:
        """After the last step, before the last export. Not called when a run is interrupted or fails."""
