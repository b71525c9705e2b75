"""Trains an encoder with a task's head, at a learning rate chosen on validation."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tilefuse.data.annotations import AnnotatedImage
from tilefuse.evaluation.blocks import Block, freeze_blocks
from tilefuse.evaluation.dense.letterbox import Letterbox, Placement, read_ahead
from tilefuse.evaluation.dense.pyramid import Pyramid
from tilefuse.evaluation.dense.task import Task
from tilefuse.evaluation.encoding import calibrate
from tilefuse.evaluation.tuning import DIVERGED, recipe, search_learning_rate, seeded, trial_steps
from tilefuse.methods.base import Batch
from tilefuse.training import train

EPOCHS, MIN_STEPS = 12, 100  # unless epochs are given
BATCH_SIZE = 8
_CALIBRATION_BATCHES = 4


@dataclass(frozen=True)
class DenseTrainer:
    """Trains copies of one encoder on one task. The encoder itself is not modified."""

    task: type[Task]
    encoder: nn.Module
    blocks: list[Block]
    freeze: int
    letterbox: Letterbox
    classes: list[str]
    device: torch.device
    seed: int
    epochs: int | None
    on_stage: Callable[[str], object]

    def steps(self, count: int) -> int:
        steps = (self.epochs or EPOCHS) * math.ceil(count / BATCH_SIZE)
        return steps if self.epochs else max(steps, MIN_STEPS)

    def tune(self, train_samples: list[AnnotatedImage], val_samples: list[AnnotatedImage]) -> float:
        """The learning rate whose short trial on `train_samples` scores best on `val_samples`."""

        def trial_score(rate: float) -> tuple[float, ...]:
            try:
                task = self.train(train_samples, rate, trial_steps(self.steps(len(train_samples))))
                scores = task.score(self.predict(task, val_samples))
            except FloatingPointError:
                return DIVERGED
            return tuple(scores[key] for key in task.score_keys)

        return search_learning_rate(trial_score)

    def build(self) -> Task:
        encoder = copy.deepcopy(self.encoder)
        pyramid = Pyramid(encoder, self.blocks, self.letterbox.size, self.device)
        task = self.task(pyramid, self.letterbox, self.classes).requires_grad_()
        freeze_blocks(encoder, self.blocks[: self.freeze])
        return task.to(self.device).to(memory_format=torch.channels_last)

    def train(self, samples: list[AnnotatedImage], rate: float, steps: int) -> Task:
        with seeded(self.seed, self.device):
            task = self.build().train()
            batches = self._batches(task, samples, steps + _CALIBRATION_BATCHES)
            training = train(task, batches, recipe(steps, rate), torch.Generator(self.device))
            for step, _ in enumerate(training, 1):
                self.on_stage(f"learning rate {rate:g}, step {step} of {steps}")
            # Recompute the BatchNorm statistics, which lag behind the weights after a short run. Use
            # augmented batches, because random scaling changes the fraction of padding.
            calibrate(task.calibration_module(), (torch.cat([images for images, *_ in batches]),))
        return task.eval()

    @torch.no_grad()
    def predict(self, task: Task, samples: list[AnnotatedImage]) -> Iterator[tuple[AnnotatedImage, Any]]:
        self.on_stage(f"scoring {len(samples)} images")
        for batch in read_ahead(self._load_for_eval, samples, BATCH_SIZE):
            batch_samples = [sample for sample, _ in batch]
            images = torch.stack([pixels for _, pixels in batch])
            yield from zip(batch_samples, task.predict(images.to(self.device), batch_samples), strict=True)

    def _load_for_eval(self, sample: AnnotatedImage) -> tuple[AnnotatedImage, Tensor]:
        return sample, self.letterbox.pixels(sample, self.letterbox.eval_placement(sample))

    def _batches(self, task: Task, samples: list[AnnotatedImage], steps: int) -> Iterator[Batch]:
        generator = np.random.default_rng(self.seed)
        shuffled = (
            samples[index] for _ in itertools.count() for index in generator.permutation(len(samples))
        )
        placed = (
            (x, self.letterbox.random_placement(x, generator))
            for x in itertools.islice(shuffled, steps * BATCH_SIZE)
        )

        def read(pair: tuple[AnnotatedImage, Placement]) -> tuple[Tensor, Tensor]:
            return self.letterbox.pixels(*pair), task.target(*pair)

        for batch in read_ahead(read, placed, BATCH_SIZE):
            images, targets = zip(*batch, strict=True)
            yield tuple(x.to(self.device) for x in (torch.stack(images), *targets))
