"""Labels from frame to frame, with a memory of fixed size."""

import functools
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from tilefuse import propagate_labels
from tilefuse.ops import checks
from tilefuse.tracking.encoders import Encoder, find_encoder
from tilefuse.tracking.features import FeatureMaps
from tilefuse.tracking.labels import elect, mask_from, mask_shares, point_votes
from tilefuse.utils.checks import check_integer
from tilefuse.utils.devices import find_device

_MEMORY_LIMIT = 2**33  # bytes of remembered features and labels


class Tracked(NamedTuple):
    mask: np.ndarray | None  # uint8 (H, W)
    keypoints: np.ndarray | None  # (K, 2)


class Tracker:
    """Carries a mask, keypoints or both from `first_frame` to each frame that `step` is given.

    Args:
        encoder: a run, an encoder's folder, a timm or transformers name, or a module with timm's
            `forward_intermediates`, which is copied.
        mask: (H, W), whole numbers from 0 to 255. Each number is one region.
        keypoints: (K, 2), x and y in pixels, with the top left pixel's centre at (0, 0).
        layer: which of the encoder's blocks, from 1. By default the deepest of stride 16 or finer, and a
            ViT's last block but one.
        size: the shorter side, in pixels, at which the encoder sees the frames.
        context: how many of the latest frames are matched, beside the first.
        temperature, top_k, radius: as for `propagate_labels`, on cosines.
    """

    def __init__(
        self,
        encoder: Encoder | FeatureMaps,
        first_frame: Image.Image,
        *,
        mask: np.ndarray | None = None,
        keypoints: np.ndarray | None = None,
        layer: int | None = None,
        size: int | None = None,
        context: int = 7,
        temperature: float = 0.1,
        top_k: int = 5,
        radius: int | None = 12,
        device: str | torch.device = "auto",
    ) -> None:
        check_settings(context, temperature, top_k, radius)
        self._frame_size = first_frame.size
        mask, keypoints = _checked(mask, keypoints, first_frame.size)
        self._propagate = functools.partial(
            propagate_labels, temperature=temperature, top_k=top_k, radius=radius
        )
        if not isinstance(encoder, FeatureMaps):
            encoder = FeatureMaps(
                find_encoder(encoder)[0], first_frame.size, layer, size, find_device(device)
            )
        self._maps = encoder
        first = self._maps(first_frame)
        self._mean = first.mean((0, 1))  # what all cells share tells none apart
        self.grid = (first.shape[0], first.shape[1])

        labels = []
        self._numbers: list[int] = [] if mask is None else np.unique(mask).tolist()
        self._points: Tensor | None = None
        self._cell = np.divide(first_frame.size, self.grid[::-1])  # its width and height in pixels
        if mask is not None:
            labels.append(mask_shares(mask, self._numbers, self.grid).to(first))
        if keypoints is not None:
            self._points = torch.from_numpy((keypoints + 0.5) / self._cell - 0.5).to(first)
            labels.append(point_votes(self._points, self.grid))
        first_labels = torch.cat(labels, -1)
        if 4 * (1 + context) * (first.numel() + first_labels.numel()) > _MEMORY_LIMIT:
            raise ValueError(
                f"a context of {context} frames of {self.grid[0]}×{self.grid[1]} cells passes the limit of "
                f"{_MEMORY_LIMIT >> 30} GiB; choose a smaller context or size"
            )
        # Place 0 is the first frame's, and the others are taken in turn.
        self._features = first.new_empty(1 + context, *first.shape)
        self._labels = first.new_empty(1 + context, *first_labels.shape)
        self._features[0], self._labels[0] = self._unit(first), first_labels
        self._steps = 0

    def step(self, frame: Image.Image) -> Tracked:
        """The mask and the keypoints in the next frame. What is not tracked is None."""
        if frame.size != self._frame_size:
            raise ValueError(f"frame has the size {frame.size}, and the first had {self._frame_size}")
        features, known, split = self._unit(self._maps(frame)), 1 + self._steps, len(self._numbers)
        labels = self._propagate(self._features[:known], features, self._labels[:known])
        mask = mask_from(labels[..., :split], self._numbers, self._frame_size) if split else None
        keypoints = None
        if self._points is not None:
            first_votes = self._propagate(self._features[:1], features, self._labels[:1, ..., split:])
            self._points = elect(labels[..., split:], first_votes, self._points)
            labels[..., split:] = point_votes(self._points, self.grid)  # afresh, or they would blur
            keypoints = (self._points.cpu().numpy() + 0.5) * self._cell - 0.5
        if context := len(self._features) - 1:
            place = 1 + self._steps % context
            self._features[place], self._labels[place] = features, labels
        self._steps += 1
        return Tracked(mask, keypoints)

    def _unit(self, features: Tensor) -> Tensor:
        return F.normalize(features - self._mean, dim=-1)


def check_settings(context: int, temperature: float, top_k: int, radius: int | None) -> None:
    check_integer("context", context, least=0)
    checks.temperature(temperature, torch.empty(0))
    check_integer("top_k", top_k, least=1)
    if radius is not None:
        check_integer("radius", radius, least=0)


def _checked(mask: np.ndarray | None, keypoints: np.ndarray | None, size: tuple[int, int]) -> Tracked:
    if mask is None and keypoints is None:
        raise ValueError("there is nothing to track: give a mask, keypoints or both")
    if mask is not None:
        mask = np.asarray(mask)
        if mask.shape != size[::-1]:
            raise ValueError(f"mask must have the frame's shape {size[::-1]}; got {mask.shape}")
        if mask.dtype.kind not in "biu" or mask.min() < 0 or mask.max() > 255:
            raise ValueError("mask must hold whole numbers from 0 to 255")
        mask = mask.astype(np.uint8)
    if keypoints is not None:
        keypoints = np.asarray(keypoints, np.float64)
        if keypoints.shape[1:] != (2,) or not keypoints.size or not np.isfinite(keypoints).all():
            raise ValueError(f"keypoints must be finite, of shape (K, 2); got {keypoints.shape}")
    return Tracked(mask, keypoints)
