"""Semantic segmentation: torchvision's FCN head on the pyramid's finest level, scored by torchmetrics."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics.classification import MulticlassJaccardIndex
from torchvision.models.segmentation.fcn import FCNHead

from tilefuse.data.annotations import VOID, AnnotatedImage
from tilefuse.evaluation.dense.letterbox import Letterbox, Placement
from tilefuse.evaluation.dense.pyramid import Pyramid
from tilefuse.evaluation.dense.task import Task
from tilefuse.evaluation.dense.upsampling import upsampled_argmax


class _FinestLevel(nn.Module):
    def forward(self, levels: dict[str, Tensor]) -> Tensor:
        return next(iter(levels.values()))


class Segmentation(Task):
    score_keys = ("miou",)

    def __init__(self, pyramid: Pyramid, letterbox: Letterbox, classes: list[str]) -> None:
        super().__init__(pyramid, letterbox, classes)
        self.head = FCNHead(pyramid.out_channels, len(classes))

    def target(self, sample: AnnotatedImage, placement: Placement) -> Tensor:
        return self.letterbox.mask(sample, placement)

    def calibration_module(self) -> nn.Module:
        return nn.Sequential(self.pyramid, _FinestLevel(), self.head)

    def forward(self, images: Tensor, *masks: Tensor) -> Tensor:
        targets = torch.stack(masks)
        total = F.cross_entropy(self._logits(images), targets, ignore_index=VOID, reduction="sum")
        return total / (targets != VOID).sum().clamp(min=1)

    def predict(self, images: Tensor, samples: list[AnnotatedImage]) -> Iterator[Tensor]:
        """Class ids (H, W) for each image."""
        for logits, sample in zip(self._logits(images), samples, strict=True):
            if not logits.isfinite().all():
                raise FloatingPointError("the logits are not finite")
            height, width = self.letterbox.eval_placement(sample).size
            yield upsampled_argmax(logits[:, :height, :width], sample.size).cpu()

    def score(self, predictions: Iterable[tuple[AnnotatedImage, Tensor]]) -> dict[str, Any]:
        return mean_iou(predictions, self.classes)

    def _logits(self, images: Tensor) -> Tensor:
        return F.interpolate(self.calibration_module()(images), self.letterbox.size, mode="bilinear")


def mean_iou(predictions: Iterable[tuple[AnnotatedImage, Tensor]], classes: list[str]) -> dict[str, Any]:
    """IoU over all pixels, averaged over the classes in the ground truth, whatever is predicted."""
    metric = MulticlassJaccardIndex(len(classes), average="none", ignore_index=VOID, validate_args=False)
    for sample, predicted in predictions:
        assert sample.mask is not None
        metric.update(predicted[None], torch.from_numpy(sample.mask())[None].long())
    rows = zip(classes, metric.compute().tolist(), metric.confmat.sum(1).tolist(), strict=True)
    per_class = {name: 100 * iou for name, iou, pixels in rows if pixels}
    return {"miou": sum(per_class.values()) / len(per_class), "per_class": per_class}
