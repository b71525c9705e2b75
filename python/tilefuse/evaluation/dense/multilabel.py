"""Multi-label classification, as in Pascal VOC: a linear layer on the encoder's pooled map, scored by mAP."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import average_precision_score, precision_recall_curve
from torch import Tensor, nn

from tilefuse.data.annotations import VOID, AnnotatedImage
from tilefuse.evaluation.dense.letterbox import Letterbox, Placement
from tilefuse.evaluation.dense.pyramid import Pyramid
from tilefuse.evaluation.dense.task import Task


class _Classifier(nn.Module):
    def __init__(self, pyramid: Pyramid, classes: int) -> None:
        super().__init__()
        pyramid.fpn = nn.Identity()  # only the encoder's last map is used
        self.pyramid, width = pyramid, pyramid.blocks[-1].shape[0]
        # With BatchNorm, one learning rate suits features of any magnitude.
        self.head = nn.Sequential(nn.BatchNorm1d(width, affine=False), nn.Linear(width, classes))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.pyramid.encode(images)[-1].float().mean((2, 3)))


class MultiLabel(Task):
    score_keys = ("map", "map_voc07")

    def __init__(self, pyramid: Pyramid, letterbox: Letterbox, classes: list[str]) -> None:
        super().__init__(pyramid, letterbox, classes)
        self.classifier = _Classifier(pyramid, len(classes))

    def target(self, sample: AnnotatedImage, placement: Placement) -> Tensor:
        return torch.tensor(_labels(sample, self.classes), dtype=torch.float32)

    def calibration_module(self) -> nn.Module:
        return self.classifier

    def forward(self, images: Tensor, *labels: Tensor) -> Tensor:
        targets = torch.stack(labels)
        return F.binary_cross_entropy_with_logits(
            self.classifier(images), targets.clamp(min=0), targets != VOID
        )

    def predict(self, images: Tensor, samples: list[AnnotatedImage]) -> Tensor:
        """The logits (classes,) of each image."""
        if not (logits := self.classifier(images).cpu()).isfinite().all():
            raise FloatingPointError("the logits are not finite")
        return logits

    def score(self, predictions: Iterable[tuple[AnnotatedImage, Tensor]]) -> dict[str, Any]:
        return multilabel_map(predictions, self.classes)


def _labels(sample: AnnotatedImage, classes: list[str]) -> list[int]:
    """1 or 0 for each class. VOID where the image has only difficult objects of it, or crowds."""
    present = {box.name for box in sample.boxes}
    return [1 if name in sample.scored_classes else VOID if name in present else 0 for name in classes]


def multilabel_map(
    predictions: Iterable[tuple[AnnotatedImage, Tensor]], classes: list[str]
) -> dict[str, Any]:
    """The mean over the classes that have a positive: of scikit-learn's AP, and of VOC 2007's 11-point AP."""
    pairs = [(_labels(sample, classes), logits.tolist()) for sample, logits in predictions]
    labels, scores = (np.array(x).T for x in zip(*pairs, strict=True))
    per_class, eleven_point = {}, []
    for name, truth, score in zip(classes, labels, scores, strict=True):
        if (truth == 1).any():
            scored = truth[truth != VOID], score[truth != VOID]
            per_class[name] = 100 * float(average_precision_score(*scored))
            precision, recall = (
                x[:-1] for x in precision_recall_curve(*scored)[:2]
            )  # the last has no threshold
            eleven_point += [100 * precision[recall >= level / 10].max() for level in range(11)]
    return {
        "map": float(np.mean([*per_class.values()])),
        "map_voc07": float(np.mean(eleven_point)),
        "per_class": per_class,
    }
