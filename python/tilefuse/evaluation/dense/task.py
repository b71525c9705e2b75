"""The interface of the tasks that read VOC's and COCO's layouts."""

import abc
from collections.abc import Iterable
from typing import Any, ClassVar

from torch import Tensor

from tilefuse.data.annotations import AnnotatedImage
from tilefuse.evaluation.dense.letterbox import Letterbox, Placement
from tilefuse.evaluation.dense.pyramid import Pyramid
from tilefuse.methods.base import Method


class Task(Method, abc.ABC):
    """A head on a feature pyramid. `task(images, *targets)` returns the loss, given one target per image."""

    score_keys: ClassVar[tuple[str, ...]]  # the first one selects the learning rate

    def __init__(self, pyramid: Pyramid, letterbox: Letterbox, classes: list[str]) -> None:
        super().__init__()
        self.pyramid, self.letterbox, self.classes = pyramid, letterbox, classes

    @abc.abstractmethod
    def target(self, sample: AnnotatedImage, placement: Placement) -> Tensor:
        """The sample's training target, in input coordinates."""

    @abc.abstractmethod
    def calibration_module(self) -> Any:
        """A module that takes images and contains all the BatchNorms, for `calibrate`."""

    @abc.abstractmethod
    def predict(self, images: Tensor, samples: list[AnnotatedImage]) -> Iterable[Any]:
        """A prediction for each sample, at its original size. Raises FloatingPointError if not finite."""

    @abc.abstractmethod
    def score(self, predictions: Iterable[tuple[AnnotatedImage, Any]]) -> dict[str, Any]:
        """The `score_keys` in percent, and the first of them by class under "per_class"."""
