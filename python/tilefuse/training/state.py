"""Where a run stands, and what it returns."""

import math
from dataclasses import dataclass
from pathlib import Path


@dataclass
class TrainerState:
    """How far training has come. A run ends at `max_steps` or at `max_seconds`; the other is None.

    Attributes:
        max_steps: the length of a run of so many steps or epochs.
        max_seconds: the length of a run of so many minutes.
        step: optimizer steps taken, including those before a resume.
        seconds: training time at the last logged step, including that before a resume. Equal on all ranks.
        loss: the last logged step's loss, averaged over the ranks.

    Example:
        >>> from tilefuse.training import TrainerState
        >>> TrainerState(max_steps=200, step=50).progress
        0.25
    """

    max_steps: int | None = None
    max_seconds: float | None = None
    step: int = 0
    seconds: float = 0.0
    loss: float = math.nan

    @property
    def progress(self) -> float:
        """The fraction of the run that is done, from 0 to 1."""
        if self.max_steps is not None:
            return self.step / self.max_steps
        return min(self.seconds / (self.max_seconds or math.inf), 1.0)

    @property
    def finished(self) -> bool:
        return self.progress >= 1


@dataclass(frozen=True)
class Summary:
    """A finished run. As a path it is the run's folder, so `evaluate` and `load_encoder` take it.

    Attributes:
        encoder: the exported encoder's folder, for `tilefuse.encoders.load_encoder` or timm.
        pictures: the figures that the method drew.
        steps: optimizer steps.
        seconds: training time.
        loss: the last step's loss.
        images_per_second: over the whole run and all ranks.
        unreadable: how many images were skipped.
        classes: the class names, if the data has any. Training reads no labels.

    Example:
        >>> import torch
        >>> from tilefuse.training import pretrain
        >>> summary = pretrain("rotation", torch.rand(4, 3, 32, 32), "run", steps=1, quiet=True)
        >>> summary.steps, summary.encoder.as_posix()
        (1, 'run/encoder')
    """

    encoder: Path
    pictures: list[Path]
    steps: int
    seconds: float
    loss: float
    images_per_second: float
    unreadable: int
    classes: list[str] | None = None

    def __fspath__(self) -> str:
        return str(self.encoder.parent)
