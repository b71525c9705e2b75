"""Extracts a frame's feature map, at a resolution that suits the encoder. A cell is one map position."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tilefuse.encoders.inference import explain_input_errors, normalization
from tilefuse.evaluation.blocks import find_blocks
from tilefuse.evaluation.encoding import calibrate
from tilefuse.utils.checks import check_integer
from tilefuse.utils.private_apis import BATCH_NORM

_COARSEST_STRIDE = 16
# By default frames keep their size, with the shorter side clamped to these bounds.
_MIN_CELLS, _MAX_CELLS, _MAX_PIXELS = 24, 60, 480
_CELL_LIMIT, _PIXEL_LIMIT = 2**17, 2**24  # per frame


class FeatureMaps:
    """Extracts one layer of a model with timm's `forward_intermediates`, for frames of one (W, H).

    The model is modified: it is moved to `device`, and its position embeddings may be resampled.
    """

    def __init__(
        self,
        model: Any,
        frame_size: tuple[int, int],
        layer: int | None,
        size: int | None,
        device: torch.device,
    ) -> None:
        if not hasattr(model, "forward_intermediates"):
            raise ValueError(
                f"the encoder, a {type(model).__name__}, has no forward_intermediates to give maps"
            )
        self.model, self.device = model.to(device, torch.float32).eval(), device
        config = getattr(model, "pretrained_cfg", {})
        self.mean, self.std = (
            torch.tensor(x, device=device).view(-1, 1, 1) for x in normalization(model).values()
        )
        height, width = config.get("input_size", (3, 224, 224))[1:]
        heights = self._block_heights(height)
        indices, strides = list(heights), [max(1, round(height / count)) for count in heights.values()]
        self.layer = _choose_layer(strides, layer)
        stride, self._index = strides[self.layer - 1], indices[self.layer - 1]

        fixed = config.get("fixed_input_size") and not getattr(model, "dynamic_img_size", False)
        if fixed and not hasattr(model, "set_input_size"):
            if size is not None:
                raise ValueError(f"size cannot be chosen: this encoder takes only {width}×{height} pixels")
            self.size = (width, height)
            return
        self.size = _working_size(frame_size, size, stride, max(strides) if fixed else stride)
        if fixed:
            with _explain_errors(self.size):
                model.set_input_size(img_size=self.size[::-1])

    def __call__(self, frame: Image.Image) -> Tensor:
        """The feature map (h, w, D), whose cells tile the whole frame."""
        (features,) = self._maps(self._inputs([frame]), [self._index])
        if not features.isfinite().all():
            raise ValueError("the encoder's features hold NaN or infinity, as after a training that diverged")
        return features[0].movedim(0, -1).float()

    def calibrate(self, frames: Sequence[Image.Image]) -> None:
        """Sets an untrained encoder's BatchNorm statistics from these frames."""
        if any(isinstance(x, BATCH_NORM) for x in self.model.modules()):
            calibrate(self.model, (self._inputs(frames),))

    @torch.inference_mode(False)
    def _block_heights(self, side: int) -> dict[int, int]:
        """Map index -> map height, for each block, so that layers are numbered as in evaluation."""
        with _explain_errors((side, side)):
            blocks = find_blocks(self.model, side) if list(self.model.parameters()) else []
        if not blocks:
            maps = self._maps(torch.zeros(1, 3, side, side, device=self.device), None)
            return {index: x.shape[2] for index, x in enumerate(maps)}
        return {block.index: block.shape[1] for block in blocks}

    def _inputs(self, frames: Sequence[Image.Image]) -> Tensor:
        pixels = np.stack(
            [np.asarray(x.convert("RGB").resize(self.size, Image.Resampling.BICUBIC)) for x in frames]
        )
        return (torch.from_numpy(pixels).to(self.device).movedim(-1, 1) / 255 - self.mean) / self.std

    @torch.no_grad()
    def _maps(self, images: Tensor, layers: list[int] | None) -> list[Tensor]:
        with _explain_errors((images.shape[3], images.shape[2])):
            return self.model.forward_intermediates(
                images, indices=layers, norm=True, stop_early=layers is not None, intermediates_only=True
            )


def _explain_errors(size: tuple[int, int]) -> AbstractContextManager[None]:
    return explain_input_errors(f"RGB frames of {size[0]}×{size[1]} pixels")


def _choose_layer(strides: list[int], layer: int | None) -> int:
    """The layer to use, numbered from 1. A negative `layer` counts from the end."""
    if layer is not None:
        if not 1 <= abs(layer) <= len(strides):
            raise ValueError(
                f"layer must be from 1 to {len(strides)}, whose strides are "
                f"{', '.join(map(str, strides))}; got {layer}"
            )
        return layer if layer > 0 else len(strides) + 1 + layer
    if len(strides) > 2 and len(set(strides)) == 1:
        return len(strides) - 1  # a ViT's last block keeps less spatial information
    return max(x for x, stride in enumerate(strides, 1) if stride <= max(_COARSEST_STRIDE, min(strides)))


def _working_size(frame_size: tuple[int, int], size: int | None, stride: int, unit: int) -> tuple[int, int]:
    """The (W, H) with the frame's aspect ratio and a shorter side near `size`, in multiples of `unit`."""
    if size is None:
        size = max(_MIN_CELLS * stride, min(*frame_size, _MAX_CELLS * stride, _MAX_PIXELS))
    check_integer("size", size, least=stride)
    width, height = (unit * max(1, round(side * size / min(frame_size) / unit)) for side in frame_size)
    if width * height > min(_CELL_LIMIT * stride**2, _PIXEL_LIMIT):
        raise ValueError(
            f"frames of {width}×{height} at stride {stride} pass the limit of {_CELL_LIMIT} cells "
            f"or {_PIXEL_LIMIT} pixels; choose a smaller size"
        )
    return width, height
