"""The validated options of `evaluate`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tilefuse.evaluation.drawing import check_figure_path
from tilefuse.evaluation.saved_classifier import check_new_folder
from tilefuse.evaluation.sources import PathLike
from tilefuse.utils.checks import check_choice, check_integer

CLASSIFIERS = ("knn", "linear", "finetune", "layers")
DENSE = ("segmentation", "detection", "instances", "multilabel")


@dataclass(frozen=True, kw_only=True)
class Options:
    protocol: str
    test: Any
    fractions: list[float]  # ascending
    validation: bool
    untrained: bool | nn.Module
    epochs: int | None
    freeze: int
    image_size: int | None
    neighbours: PathLike | None
    predictions: PathLike | None
    curve: PathLike | None
    out: PathLike | None
    device: torch.device
    seed: int
    on_stage: Callable[[str], object]

    def __post_init__(self) -> None:
        check_choice("protocol", self.protocol, [*CLASSIFIERS, *DENSE])
        if not self.fractions or not all(0 < fraction <= 1 for fraction in self.fractions):
            got = ", ".join(f"{fraction:g}" for fraction in self.fractions) or "none"
            raise ValueError(f"fraction must be above 0 and at most 1, such as 0.1 for 10%; got {got}")
        check_integer("freeze", self.freeze, least=0)
        for name, value in {"epochs": self.epochs, "image_size": self.image_size}.items():
            if value is not None:
                check_integer(name, value, least=1)
        if message := self._unused_option():
            raise ValueError(f"{message}; the protocol is {self.protocol}")
        for path in (self.neighbours, self.predictions, self.curve):
            if path is not None:
                check_figure_path(path)
        if self.out is not None:
            check_new_folder(self.out)

    def _unused_option(self) -> str | None:
        """An error message if an option is set that the protocol would ignore."""
        if self.out is not None and self.protocol != "finetune":
            return "only finetune saves a classifier"
        if self.protocol in DENSE:
            if self.neighbours is not None or self.test is not None:
                return f"only the classifiers take {'test' if self.neighbours is None else 'neighbours'}"
        elif self.protocol != "finetune" and (self.epochs or self.freeze):
            return f"of the classifiers, only finetune takes {'epochs' if self.epochs else 'freeze'}"
        if self.predictions is not None and self.protocol not in ("segmentation", "detection", "instances"):
            return "only segmentation, detection and instances draw predictions"
        return None
