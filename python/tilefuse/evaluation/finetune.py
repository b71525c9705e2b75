"""Fine-tuning: trains the encoder and a new linear head on the labels, optionally with frozen blocks."""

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
from tilefuse.evaluation.protocol import (
    Hyperparameters,
    Problem,
    Protocol,
    check_all_read,
    top_k_classes,
    validation_score,
)
from tilefuse.evaluation.splits import Split
from tilefuse.evaluation.tuning import (
    DEFAULT_LEARNING_RATE,
    DIVERGED,
    prepare_for_bfloat16,
    recipe,
    search_learning_rate,
    seeded,
    trial_steps,
)
from tilefuse.methods.base import Batch, Method
from tilefuse.training import train
from tilefuse.utils.devices import has_fast_bfloat16
from tilefuse.views import View

EPOCHS, MIN_STEPS = 3, 100  # unless epochs are given
BATCH_SIZE = 64


class Classifier(Method):
    """The encoder with a BatchNorm and a linear head, trained by cross-entropy."""

    def __init__(self, encoder: nn.Module, problem: Problem) -> None:
        super().__init__()
        preprocessing = problem.preprocessing
        width = feature_width(encoder, preprocessing.size, problem.device)
        self.encoder = encoder
        self.use_bfloat16 = has_fast_bfloat16(problem.device)
        if self.use_bfloat16:
            prepare_for_bfloat16(encoder, problem.device)
        # BatchNorm makes the learning rate independent of the features' scale. A zero-initialised head
        # keeps random gradients out of the encoder in the first steps.
        self.norm, self.head = nn.BatchNorm1d(width, affine=False), nn.Linear(width, problem.classes)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.view = View(
            preprocessing.size,
            scale=(0.7, 1.0),
            interpolation=preprocessing.interpolation,
            mean=preprocessing.mean,
            std=preprocessing.std,
        )

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        pixels, sizes, labels = batch
        return self.view(pixels, generator, sizes), labels

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        """Returns the loss, or the logits if `labels` is None."""
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.use_bfloat16):
            features = self.encoder(images)
        logits = self.head(self.norm(features.float()))
        return logits if labels is None else F.cross_entropy(logits, labels, label_smoothing=0.1)


class Finetune(Protocol):
    default: ClassVar[Hyperparameters] = {"learning_rate": DEFAULT_LEARNING_RATE}
    min_validation_size = 1  # one fold only: each costs a training run per learning rate
    fitted: Classifier  # by the last `predict`

    @staticmethod
    def check_size(count: int, width: int, classes: int, device: torch.device) -> None:
        """There is no limit, as the images are streamed."""

    def tune(self, splits: list[Split]) -> Hyperparameters:
        (split,) = splits
        return {"learning_rate": search_learning_rate(lambda rate: self._trial_score(split, rate))}

    def predict(self, rows: Tensor, hyperparameters: Hyperparameters) -> Tensor:
        rate = hyperparameters["learning_rate"]
        try:
            self.fitted = model = self._train(rows, rate, self._steps(len(rows)))
            return torch.cat([top_k_classes(logits) for logits in self._logits(model, self.problem.queries)])
        except FloatingPointError as error:
            raise ValueError(f"fine-tuning diverged at the learning rate {rate:g}: {error}") from error

    def _trial_score(self, split: Split, rate: float) -> tuple[int, float]:
        try:
            model = self._train(split.train, rate, trial_steps(self._steps(len(split.train))))
            logits = torch.cat(list(self._logits(model, self.problem.labelled.subset(split.val))))
        except FloatingPointError:
            return DIVERGED
        return validation_score(logits, self.problem.labels[split.val])

    def _steps(self, count: int) -> int:
        steps = (self.problem.epochs or EPOCHS) * math.ceil(count / BATCH_SIZE)
        return steps if self.problem.epochs else max(steps, MIN_STEPS)

    def _train(self, rows: Tensor, rate: float, steps: int) -> Classifier:
        problem, device = self.problem, self.problem.device
        with seeded(problem.seed, device):
            model = Classifier(copy.deepcopy(self.encoder), problem).to(device).requires_grad_().train()
            freeze_blocks(model.encoder, problem.frozen)
            generator = torch.Generator(device).manual_seed(problem.seed)
            for _ in train(model, self._batches(rows, steps), recipe(steps, rate), generator):
                pass
            # Recompute the BatchNorm statistics, which lag behind the weights after a short run.
            calibrate(
                model,
                (
                    problem.preprocessing.calibration_batch(
                        problem.labelled.subset(rows), problem.seed, device
                    ),
                ),
            )
        return model

    def _batches(self, rows: Tensor, steps: int) -> Iterator[Batch]:
        """All epochs are one pass over concatenated shuffles, so that the workers start only once."""
        problem, size = self.problem, min(BATCH_SIZE, len(rows))
        generator = torch.Generator().manual_seed(problem.seed)
        side = problem.preprocessing.side(problem.labelled)
        epochs = range(math.ceil(steps * size / len(rows)))
        shuffles = torch.cat([torch.randperm(len(rows), generator=generator) for _ in epochs])
        order = rows[shuffles[: steps * size]]
        for pixels, sizes, indices in ordered_batches(problem.labelled.subset(order), size, side=side):
            check_all_read(len(indices), size)
            yield tuple(x.to(problem.device) for x in (pixels, sizes, problem.labels[order[indices]]))

    @torch.no_grad()
    def _logits(self, model: Classifier, images: Images) -> Iterator[Tensor]:
        count = 0
        for inputs, _ in self.problem.preprocessing.batches(images, 2 * BATCH_SIZE, self.problem.device):
            logits = model(inputs)
            if not logits.isfinite().all():
                raise FloatingPointError("the logits are not finite")
            count += len(logits)
            yield logits
        check_all_read(count, len(images))
