"""`Tracker`: propagates labels from frame to frame, with a fixed-size memory of past frames."""

import functools
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from tilefuse import propagate_labels
from tilefuse.encoders.sources import Source, load_encoder
from tilefuse.ops import checks
from tilefuse.tracking.arrays import as_ids, as_image
from tilefuse.tracking.features import FeatureMaps
from tilefuse.tracking.labels import (
    keypoints_to_votes,
    mask_to_soft_labels,
    soft_labels_to_mask,
    votes_to_keypoints,
)
from tilefuse.utils.checks import check_integer
from tilefuse.utils.devices import find_device

_MEMORY_LIMIT = 2**33  # bytes of stored features and labels


class Tracked(NamedTuple):
    """One frame's labels. What is not being tracked is None."""

    mask: np.ndarray | None  # uint8 (H, W)
    keypoints: np.ndarray | None  # (K, 2)


class Tracker:
    """Tracks a mask, keypoints or both from `first_frame` through the frames passed to `step`.

    Each cell of a frame's feature map takes a softmax-weighted mean of the labels of its `top_k` most
    similar nearby cells in the first frame and the latest `context` frames. This is the label propagation
    of Jabri et al., 2020, "Space-Time Correspondence as a Contrastive Random Walk".

    Args:
        encoder: A run folder, an encoder folder, a timm or transformers name, or a module with timm's
            `forward_intermediates`. A module is copied, not modified.
        first_frame: A PIL image, or an array (H, W, 3) in RGB order. All later frames must have its size.
        mask: Integer object ids (H, W), from 0 to 255.
        keypoints: x and y in pixels (K, 2), with the centre of the top left pixel at (0, 0).
        layer: Which of the encoder's blocks to use, from 1, or negative to count from the end. By default
            the deepest with a stride of at most 16, or a ViT's second to last.
        size: The shorter side, in pixels, to which frames are resized for the encoder.
        context: How many of the latest frames are matched, in addition to the first.
        temperature: The softmax temperature on the cosine similarities.
        top_k: How many matches each cell takes its labels from.
        radius: How far to search, in cells. None searches the whole frame.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`.

    Attributes:
        grid: The feature map's (h, w).

    Example:
        >>> import numpy as np
        >>> from PIL import Image
        >>> from tilefuse.encoders import create_encoder
        >>> from tilefuse.tracking import Tracker
        >>> mask = np.zeros((32, 48), np.uint8)
        >>> mask[8:24, 8:24] = 1
        >>> moved = np.roll(mask, 8, axis=1)
        >>> encoder = create_encoder("resnet_32px", 32)  # untrained: use a run or a pretrained model
        >>> tracker = Tracker(encoder, Image.fromarray(255 * mask), mask=mask, layer=1, size=32)
        >>> tracked = tracker.step(Image.fromarray(255 * moved))
        >>> tracked.mask.shape, bool((tracked.mask == moved).mean() > 0.95)
        ((32, 48), True)
    """

    def __init__(
        self,
        encoder: Source | FeatureMaps,
        first_frame: Image.Image | np.ndarray,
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
        first_frame = as_image(first_frame)
        self._frame_size = first_frame.size
        mask, keypoints = _validated(mask, keypoints, first_frame.size)
        self._propagate = functools.partial(
            propagate_labels, temperature=temperature, top_k=top_k, radius=radius
        )
        if not isinstance(encoder, FeatureMaps):
            encoder = FeatureMaps(load_encoder(encoder), first_frame.size, layer, size, find_device(device))
        self._maps = encoder
        first = self._maps(first_frame)
        self._mean = first.mean((0, 1))  # subtracted: a component common to all cells only blurs matching
        self.grid = (first.shape[0], first.shape[1])

        labels = []
        self._numbers: list[int] = [] if mask is None else np.unique(mask).tolist()
        self._points: Tensor | None = None
        self._cell = np.divide(first_frame.size, self.grid[::-1])  # a cell's (width, height) in pixels
        if mask is not None:
            labels.append(mask_to_soft_labels(mask, self._numbers, self.grid).to(first))
        if keypoints is not None:
            self._points = torch.from_numpy((keypoints + 0.5) / self._cell - 0.5).to(first)
            labels.append(keypoints_to_votes(self._points, self.grid))
        first_labels = torch.cat(labels, -1)
        if 4 * (1 + context) * (first.numel() + first_labels.numel()) > _MEMORY_LIMIT:
            raise ValueError(
                f"a context of {context} frames of {self.grid[0]}×{self.grid[1]} cells passes the limit of "
                f"{_MEMORY_LIMIT >> 30} GiB; choose a smaller context or size"
            )
        # Slot 0 holds the first frame. The others are a ring buffer of the latest frames.
        self._features = first.new_empty(1 + context, *first.shape)
        self._labels = first.new_empty(1 + context, *first_labels.shape)
        self._features[0], self._labels[0] = self._normalize(first), first_labels
        self._steps = 0

    def step(self, frame: Image.Image | np.ndarray) -> Tracked:
        """Tracks into the next frame.

        Returns:
            A named tuple `(mask, keypoints)`: uint8 ids (H, W), and x and y in pixels (K, 2). What is not
            being tracked is None.
        """
        frame = as_image(frame)
        if frame.size != self._frame_size:
            raise ValueError(f"frame has the size {frame.size}, and the first had {self._frame_size}")
        features, filled = self._normalize(self._maps(frame)), 1 + self._steps
        split = len(self._numbers)  # the label channels are the mask's, then the keypoints' votes
        labels = self._propagate(self._features[:filled], features, self._labels[:filled])
        mask = soft_labels_to_mask(labels[..., :split], self._numbers, self._frame_size) if split else None
        keypoints = None
        if self._points is not None:
            first_votes = self._propagate(self._features[:1], features, self._labels[:1, ..., split:])
            self._points = votes_to_keypoints(labels[..., split:], first_votes, self._points)
            # Store fresh votes: propagated ones would diffuse from frame to frame.
            labels[..., split:] = keypoints_to_votes(self._points, self.grid)
            keypoints = (self._points.cpu().numpy() + 0.5) * self._cell - 0.5
        if context := len(self._features) - 1:
            slot = 1 + self._steps % context
            self._features[slot], self._labels[slot] = features, labels
        self._steps += 1
        return Tracked(mask, keypoints)

    def _normalize(self, features: Tensor) -> Tensor:
        return F.normalize(features - self._mean, dim=-1)


def check_settings(context: int, temperature: float, top_k: int, radius: int | None) -> None:
    check_integer("context", context, least=0)
    checks.temperature(temperature, torch.empty(0))
    check_integer("top_k", top_k, least=1)
    if radius is not None:
        check_integer("radius", radius, least=0)


def _validated(mask: np.ndarray | None, keypoints: np.ndarray | None, size: tuple[int, int]) -> Tracked:
    if mask is None and keypoints is None:
        raise ValueError("there is nothing to track: give a mask, keypoints or both")
    if mask is not None:
        mask = np.asarray(mask)
        if mask.shape != size[::-1]:
            raise ValueError(f"mask must have the frame's shape {size[::-1]}; got {mask.shape}")
        mask = as_ids(mask)
    if keypoints is not None:
        keypoints = np.asarray(keypoints, np.float64)
        if keypoints.shape[1:] != (2,) or not keypoints.size or not np.isfinite(keypoints).all():
            raise ValueError(f"keypoints must be finite, of shape (K, 2); got {keypoints.shape}")
    return Tracked(mask, keypoints)
