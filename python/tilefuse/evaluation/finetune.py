"""Training the encoder on the labels, whole or past its first blocks, under a new linear head."""

import copy
import math
from collections.abc import Iterator
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.data import Images, ordered_batches
from tilefuse.evaluation.blocks import freeze_blocks
from tilefuse.evaluation.encoding import calibrate, feature_width
from tilefuse.evaluation.protocol import Choice, Problem, Protocol, guesses, merit, require_all
from tilefuse.evaluation.splits import Split
from tilefuse.evaluation.tuning import (
    DEFAULT_RATE,
    DIVERGED,
    climb,
    prepare_for_bfloat16,
    recipe,
    seeded,
    trial_steps,
)
from tilefuse.methods.base import Batch, Method
from tilefuse.training import train
from tilefuse.utils.devices import quick_in_bfloat16
from tilefuse.views import View

EPOCHS, LEAST_STEPS = 3, 100  # unless epochs are given
BATCH_SIZE = 64


class Supervised(Method):
    def __init__(self, encoder: nn.Module, problem: Problem) -> None:
        super().__init__()
        inputs = problem.input
        width = feature_width(encoder, inputs.size, problem.device)
        self.encoder = encoder
        self.mixed = quick_in_bfloat16(problem.device)
        if self.mixed:
            prepare_for_bfloat16(encoder, problem.device)
        # Standardised features suit one rate whatever their scale, and a zero head sends no noise back.
        self.norm, self.head = nn.BatchNorm1d(width, affine=False), nn.Linear(width, problem.classes)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.view = View(
            inputs.size,
            scale=(0.7, 1.0),
            interpolation=inputs.interpolation,
            mean=inputs.mean,
            std=inputs.std,
        )

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        pixels, sizes, labels = batch
        return self.view(pixels, generator, sizes), labels

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        """The loss, or without labels the logits."""
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.mixed):
            features = self.encoder(images)
        logits = self.head(self.norm(features.float()))
        return logits if labels is None else F.cross_entropy(logits, labels, label_smoothing=0.1)


class Finetune(Protocol):
    default: ClassVar[Choice] = {"learning_rate": DEFAULT_RATE}
    enough = 1  # each fold costs a training for each rate

    @staticmethod
    def check_size(count: int, width: int, classes: int, device: torch.device) -> None:
        """The images are streamed, so any number will do."""

    def choose(self, splits: list[Split]) -> Choice:
        (split,) = splits
        return {"learning_rate": climb(lambda rate: self._try(split, rate))}

    def predict(self, rows: Tensor, choice: Choice) -> Tensor:
        rate = choice["learning_rate"]
        try:
            method = self._train(rows, rate, self._steps(len(rows)))
            return torch.cat([guesses(logits) for logits in self._logits(method, self.problem.queries)])
        except FloatingPointError as error:
            raise ValueError(f"fine-tuning diverged at the learning rate {rate:g}: {error}") from error

    def _try(self, split: Split, rate: float) -> tuple[int, float]:
        try:
            method = self._train(split.fit, rate, trial_steps(self._steps(len(split.fit))))
            logits = torch.cat(list(self._logits(method, self.problem.labelled.subset(split.held))))
        except FloatingPointError:
            return DIVERGED
        return merit(logits, self.problem.labels[split.held])

    def _steps(self, count: int) -> int:
        steps = (self.problem.epochs or EPOCHS) * math.ceil(count / BATCH_SIZE)
        return steps if self.problem.epochs else max(steps, LEAST_STEPS)

    def _train(self, rows: Tensor, rate: float, steps: int) -> Supervised:
        problem, device = self.problem, self.problem.device
        with seeded(problem.seed, device):
            method = Supervised(copy.deepcopy(self.encoder), problem).to(device).requires_grad_().train()
            freeze_blocks(method.encoder, problem.frozen)
            generator = torch.Generator(device).manual_seed(problem.seed)
            for _ in train(method, self._batches(rows, steps), recipe(steps, rate), generator):
                pass
            # After a short training, the running statistics lag behind the weights.
            calibrate(method, (problem.input.sample(problem.labelled.subset(rows), problem.seed, device),))
        return method

    def _batches(self, rows: Tensor, steps: int) -> Iterator[Batch]:
        """All the epochs are one pass over a repeated, shuffled list, so the readers start only once."""
        problem, size = self.problem, min(BATCH_SIZE, len(rows))
        generator = torch.Generator().manual_seed(problem.seed)
        side = problem.input.side(problem.labelled)
        epochs = range(math.ceil(steps * size / len(rows)))
        shuffles = torch.cat([torch.randperm(len(rows), generator=generator) for _ in epochs])
        order = rows[shuffles[: steps * size]]
        for pixels, sizes, at in ordered_batches(problem.labelled.subset(order), size, side=side):
            require_all(len(at), size)
            yield tuple(x.to(problem.device) for x in (pixels, sizes, problem.labels[order[at]]))

    @torch.no_grad()
    def _logits(self, method: Supervised, images: Images) -> Iterator[Tensor]:
        count = 0
        for inputs, _ in self.problem.input.batches(images, 2 * BATCH_SIZE, self.problem.device):
            logits = method(inputs)
            if not logits.isfinite().all():
                raise FloatingPointError("the logits are not finite")
            count += len(logits)
            yield logits
        require_all(count, len(images))
