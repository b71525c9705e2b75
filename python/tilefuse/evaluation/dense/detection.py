"""Object detection: torchvision's Faster R-CNN on the feature pyramid, scored by pycocotools."""

import contextlib
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FasterRCNN, FastRCNNPredictor, TwoMLPHead
from torchvision.ops import MultiScaleRoIAlign

from tilefuse.data.annotations import AnnotatedImage
from tilefuse.evaluation.dense.letterbox import Letterbox, Placement
from tilefuse.evaluation.dense.pyramid import Pyramid
from tilefuse.evaluation.dense.task import Task

_ANCHOR_SIZES = 8  # the minimum number of anchor sizes, over all levels
_ROI_SIZE = 7


class Detection(Task):
    """Faster R-CNN. Anchors and proposal counts scale with the image size, and the head with the encoder."""

    score_keys: ClassVar[tuple[str, ...]] = ("map", "map50")

    def __init__(self, pyramid: Pyramid, letterbox: Letterbox, classes: list[str]) -> None:
        super().__init__(pyramid, letterbox, classes)
        self.class_ids = {name: number for number, name in enumerate(classes, 1)}
        levels, side, width = len(pyramid.levels), letterbox.side, pyramid.out_channels
        sizes = np.geomspace(side / 24, side * 0.75, levels * math.ceil(_ANCHOR_SIZES / levels)).clip(min=2)
        proposals = min(max(side, 64), 1000)
        self.detector = self._detector(
            pyramid,
            # The images are already normalised and resized.
            image_mean=(0, 0, 0),
            image_std=(1, 1, 1),
            fixed_size=letterbox.size[::-1],
            rpn_anchor_generator=AnchorGenerator(sizes.reshape(levels, -1).tolist(), [(0.5, 1, 2)] * levels),
            rpn_pre_nms_top_n_train=2 * proposals,
            rpn_post_nms_top_n_train=2 * proposals,
            rpn_pre_nms_top_n_test=proposals,
            rpn_post_nms_top_n_test=proposals,
            box_roi_pool=MultiScaleRoIAlign(list(map(str, pyramid.levels)), _ROI_SIZE, sampling_ratio=2),
            box_head=TwoMLPHead(width * _ROI_SIZE**2, 4 * width),
            box_predictor=FastRCNNPredictor(4 * width, 1 + len(classes)),
            box_batch_size_per_image=proposals // 2,
        )

    def _detector(self, pyramid: Pyramid, **options: Any) -> Any:
        return FasterRCNN(pyramid, **options)

    def target(self, sample: AnnotatedImage, placement: Placement) -> Tensor:
        """(N, 5): x1, y1, x2, y2 and class id. Crowds are left out."""
        objects = [(*box.corners, self.class_ids[box.name]) for box in sample.boxes if not box.crowd]
        rows = torch.tensor(objects, dtype=torch.float32).reshape(-1, 5)
        corners, visible = self.letterbox.boxes(rows[:, :4], sample, placement)
        return torch.cat([corners, rows[:, 4:]], 1)[visible]

    def calibration_module(self) -> nn.Module:
        return self.pyramid

    def forward(self, images: Tensor, *objects: Tensor) -> Tensor:
        targets = [{"boxes": rows[:, :4], "labels": rows[:, 4].long()} for rows in objects]
        return torch.stack(list(self.detector(list(images), targets).values())).sum()

    def predict(self, images: Tensor, samples: list[AnnotatedImage]) -> Iterator[Any]:
        """(N, 6) for each image: x1, y1, x2, y2, class id from 1, and confidence."""
        return (rows for rows, _ in self._detect(images, samples))

    def _detect(
        self, images: Tensor, samples: list[AnnotatedImage]
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Those rows and, from Mask R-CNN, their masks' probabilities (N, 1, H, W) in input coordinates."""
        # torchvision silently drops non-finite boxes, so a diverged model would just score badly.
        with self.detector.roi_heads.box_predictor.register_forward_hook(_require_finite):
            detections = self.detector(list(images))
        for output, sample in zip(detections, samples, strict=True):
            limits, placed = (
                torch.tensor(x[::-1] * 2) for x in (sample.size, self.letterbox.eval_placement(sample).size)
            )
            corners = (output["boxes"].cpu() * limits / placed).minimum(limits)
            rows = torch.column_stack([corners, output["labels"].cpu(), output["scores"].cpu()])
            kept = (corners[:, 2:] > corners[:, :2]).all(1)
            yield rows[kept], output["masks"].cpu()[kept] if "masks" in output else None

    def score(self, predictions: Iterable[tuple[AnnotatedImage, Any]]) -> dict[str, Any]:
        return mean_average_precision(predictions, self.classes)


def _require_finite(_: nn.Module, __: object, outputs: tuple[Tensor, Tensor]) -> None:
    if not len(outputs[0]) or not all(x.isfinite().all() for x in outputs):
        raise FloatingPointError("the detector's outputs are not finite")


def mean_average_precision(
    predictions: Iterable[tuple[AnnotatedImage, Any]], classes: list[str], masks: bool = False
) -> dict[str, Any]:
    """COCO mAP with up to 100 detections per image, over the classes that have ground truth.

    With `masks`, a prediction is the rows and each one's RLE, and the overlaps are those of the masks.
    """
    class_ids = {name: number for number, name in enumerate(classes, 1)}
    images, ground_truth, detections = [], [], []
    for image, (sample, prediction) in enumerate(predictions):
        images.append({"id": image, "height": sample.size[0], "width": sample.size[1]})
        rows, runs = prediction if masks else (prediction, [None] * len(prediction))
        true_runs = (
            list(map(to_runs, sample.instances()))
            if masks and sample.instances
            else [None] * len(sample.boxes)
        )
        for box, shape in zip(sample.boxes, true_runs, strict=True):
            # COCOeval ignores objects whose area is out of range, which implements VOC's `difficult`.
            flags = {"iscrowd": int(box.crowd)} | ({"area": -1} if box.difficult else {})
            ground_truth.append(_annotation(image, box.corners, class_ids[box.name], shape) | flags)
        for row, shape in zip(rows.tolist(), runs, strict=True):
            detections.append(_annotation(image, row[:4], int(row[4]), shape) | {"score": row[5]})
    with contextlib.redirect_stdout(io.StringIO()):
        scorer = COCOeval(
            *(_to_coco(images, x, len(classes)) for x in (ground_truth, detections)),
            "segm" if masks else "bbox",
        )
        scorer.params.areaRng, scorer.params.maxDets = [[0, math.inf]], [100]
        scorer.evaluate()
        scorer.accumulate()
    averages = 100 * scorer.eval["precision"][..., 0, 0].mean(1)  # (IoU from 0.5 to 0.95, classes)
    scored = np.flatnonzero(averages[0] >= 0)
    return {
        "map": float(averages[:, scored].mean()),
        "map50": float(averages[0, scored].mean()),
        "per_class": {classes[index]: float(averages[:, index].mean()) for index in scored},
    }


def to_runs(mask: np.ndarray) -> dict[str, Any]:
    """A mask (H, W) as pycocotools' RLE."""
    return rle.encode(np.asfortranarray(mask, np.uint8))


def _annotation(image: int, corners: Sequence[float], number: int, runs: Any) -> dict[str, Any]:
    left, top, right, bottom = corners
    box = [left, top, right - left, bottom - top]
    return {
        "image_id": image,
        "category_id": number,
        "bbox": box,
        "area": box[2] * box[3],
        "segmentation": runs,
    }


def _to_coco(images: list[dict[str, int]], annotations: list[dict[str, Any]], classes: int) -> Any:
    index = COCO()
    index.dataset = {
        "images": images,
        "categories": [{"id": number} for number in range(1, classes + 1)],
        # Ids start at 1, as COCOeval uses 0 for "unmatched".
        "annotations": [x | {"id": number} for number, x in enumerate(annotations, 1)],
    }
    index.createIndex()
    return index
