"""The interface of the classification protocols: `tune`, then `predict`. Neither sees a test label."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from tilefuse.data import Images
from tilefuse.encoders.inference import Preprocessing
from tilefuse.evaluation.blocks import Block
from tilefuse.evaluation.encoding import features
from tilefuse.evaluation.splits import Split

Hyperparameters = dict[str, float]
TOP_K = 5
_MAX_FEATURE_VALUES = 2**32


@dataclass(frozen=True)
class Problem:
    """The labelled images to train on, and the query images to classify."""

    labelled: Images
    labels: Tensor  # from 0 to classes - 1
    classes: int
    queries: Images
    preprocessing: Preprocessing
    device: torch.device
    seed: int
    epochs: int | None
    frozen: Sequence[Block] = ()

    def features(self, encoder: nn.Module) -> tuple[Tensor, Tensor]:
        """The features of the labelled images (N, D) and of the queries (Q, D)."""
        labelled, queries = (
            features(encoder, images, image_size=self.preprocessing.size)[0]
            for images in (self.labelled, self.queries)
        )
        check_all_read(len(labelled) + len(queries), len(self.labelled) + len(self.queries))
        return labelled, queries


class Protocol(abc.ABC):
    """A way to turn an encoder into a classifier. `rows` are indices into `problem.labelled`."""

    default: ClassVar[Hyperparameters]  # used when there are too few labels to validate
    min_validation_size: ClassVar[int]  # folds are added until this many images have been validated on

    def __init__(self, encoder: nn.Module, problem: Problem) -> None:
        self.encoder, self.problem = encoder, problem

    @staticmethod
    def check_size(count: int, width: int, classes: int, device: torch.device) -> None:
        """Raises ValueError if the problem is too large. Called before any image is read."""
        if count * width > _MAX_FEATURE_VALUES:
            raise ValueError(
                f"{count:,} images of {width} features exceed the limit of 16 GiB; use a smaller --fraction"
            )

    @abc.abstractmethod
    def tune(self, splits: list[Split]) -> Hyperparameters:
        """The hyperparameters with the best validation score over these folds."""

    @abc.abstractmethod
    def predict(self, rows: Tensor, hyperparameters: Hyperparameters) -> Tensor:
        """Fits on `rows`, and returns the queries' `top_k_classes`."""


def check_all_read(read: int, count: int) -> None:
    if read != count:
        raise ValueError(f"{count - read} images that were readable no longer are; has the data changed?")


def top_k_classes(scores: Tensor) -> Tensor:
    """Scores (Q, classes) -> the best classes (Q, min(5, classes)), best first."""
    return scores.topk(min(TOP_K, scores.shape[1])).indices.cpu()


def validation_score(logits: Tensor, labels: Tensor) -> tuple[int, float]:
    """(number correct, log-likelihood). The second breaks the ties of a small validation set."""
    logits = logits.cpu()
    loss = nn.functional.cross_entropy(logits, labels, reduction="sum")
    return int((logits.argmax(1) == labels).sum()), -loss.item()
