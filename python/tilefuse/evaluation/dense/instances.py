"""Instance segmentation: torchvision's Mask R-CNN on the feature pyramid, scored by pycocotools."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models.detection.mask_rcnn import MaskRCNN, MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign, masks_to_boxes

from tilefuse.data.annotations import AnnotatedImage
from tilefuse.evaluation.dense.detection import Detection, mean_average_precision, to_runs
from tilefuse.evaluation.dense.letterbox import Placement
from tilefuse.evaluation.dense.pyramid import Pyramid

_MASK_ROI_SIZE = 14


class InstanceSegmentation(Detection):
    """`Detection`'s network with a mask head of two layers, half as wide as the pyramid."""

    score_keys = ("map", "map50", "box_map")

    def _detector(self, pyramid: Pyramid, **options: Any) -> Any:
        levels, width = list(map(str, pyramid.levels)), pyramid.out_channels // 2
        return MaskRCNN(
            pyramid,
            mask_roi_pool=MultiScaleRoIAlign(levels, _MASK_ROI_SIZE, sampling_ratio=2),
            mask_head=MaskRCNNHeads(pyramid.out_channels, [width] * 2, dilation=1),
            mask_predictor=MaskRCNNPredictor(width, width, 1 + len(self.classes)),
            **options,
        )

    def target(self, sample: AnnotatedImage, placement: Placement) -> Tensor:
        """int16 (N, H, W): each visible object's class id on its pixels, and else 0. Without crowds."""
        assert sample.instances is not None
        _, visible = self.letterbox.boxes(
            torch.tensor([x.corners for x in sample.boxes]).reshape(-1, 4), sample, placement
        )
        masks = torch.zeros(len(sample.boxes), *self.letterbox.size, dtype=torch.int16)
        for target, box, mask in zip(masks, sample.boxes, sample.instances(), strict=True):
            target[self.letterbox.place(mask.astype(np.uint8), placement, 0) > 0] = (
                0 if box.crowd else self.class_ids[box.name]
            )
        return masks[visible & masks.flatten(1).any(1).bool()]

    def forward(self, images: Tensor, *objects: Tensor) -> Tensor:
        past_the_last_pixel = images.new_tensor([0, 0, 1, 1])
        targets = [
            {
                "boxes": masks_to_boxes(x) + past_the_last_pixel,
                "labels": x.flatten(1).amax(1).long(),
                "masks": (x > 0).byte(),
            }
            for x in objects
        ]
        return torch.stack(list(self.detector(list(images), targets).values())).sum()

    def predict(self, images: Tensor, samples: list[AnnotatedImage]) -> Iterator[tuple[Tensor, list[Any]]]:
        """For each image, `Detection`'s rows and each one's mask as RLE."""
        for (rows, masks), sample in zip(self._detect(images, samples), samples, strict=True):
            assert masks is not None
            height, width = self.letterbox.eval_placement(sample).size
            resized = (
                F.interpolate(x[None, :, :height, :width], sample.size, mode="bilinear") for x in masks
            )
            yield rows, [to_runs(x[0, 0].numpy() > 0.5) for x in resized]

    def score(self, predictions: Iterable[tuple[AnnotatedImage, Any]]) -> dict[str, Any]:
        found = list(predictions)
        boxes = mean_average_precision(((sample, rows) for sample, (rows, _) in found), self.classes)
        return mean_average_precision(found, self.classes, masks=True) | {"box_map": boxes["map"]}
