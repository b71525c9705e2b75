"""The data sets that ship with scikit-learn, split into training, validation and held-out sets.

The splits ignore the demo's seed, so no seed tests on a sample that was used to choose hyperparameters.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn import datasets
from sklearn.model_selection import train_test_split
from torch import Tensor

from tilefuse.views import Warp, read_at, uniform

SPLITS = ("training", "validation", "held-out")

_COLUMNS = {"training": slice(320, 640), "validation": slice(0, 160), "held-out": slice(160, 320)}
_CAMERA = Warp(shift=12, degrees=8, zoom=1.1)


class Labelled(NamedTuple):
    inputs: Tensor
    labels: Tensor


def digits(split: str) -> Labelled:
    """Handwritten digits (N, 1, 8, 8), from 0 to 1."""
    pixels, labels = _stratified_split(datasets.load_digits(), split)
    return Labelled(pixels.view(-1, 1, 8, 8) / 16, labels)


def tumours(split: str) -> Labelled:
    """The Wisconsin breast cancer table: 30 measurements of cell nuclei, and a diagnosis."""
    return _stratified_split(datasets.load_breast_cancer(), split)


def photographs(split: str) -> Tensor:
    """A vertical strip of each of the two photographs: (2, 3, 427, W), from 0 to 1."""
    pixels = torch.from_numpy(np.stack(datasets.load_sample_images().images))
    return pixels[:, :, _COLUMNS[split]].movedim(-1, 1).contiguous() / 255


def camera_clips(
    photos: Tensor, clips_per_photo: int, size: int, generator: torch.Generator
) -> Iterator[Tensor]:
    """Batches of two-frame clips (B, 2, 3, size, size): a camera pans, rolls and zooms over each photo."""
    count, _, height, width = photos.shape
    while True:
        points = _CAMERA.points(count * clips_per_photo * 2, (size, size), generator)
        points = points.view(count, clips_per_photo, -1, 2)
        low, high = points.aminmax(dim=2, keepdim=True)
        # How far a clip can move and stay inside.
        slack = torch.tensor([width - 1, height - 1]) - (high - low)
        if slack.min() < 0:
            raise ValueError(f"photographs of {height}×{width} are too small for frames of {size}×{size}")
        points = points + (uniform(slack.shape, 0.5, generator) * slack - (low + high) / 2)
        frames = read_at(photos, points).view(count, 3, clips_per_photo, 2, size, size)
        yield frames.movedim(1, 3).flatten(0, 1)


def _stratified_split(table: Any, split: str) -> Labelled:
    """Returns one split of 60% training, 15% validation and 25% held out, stratified by class."""
    labels = table.target
    rest, held_out = train_test_split(np.arange(len(labels)), test_size=0.25, stratify=labels, random_state=0)
    training, validation = train_test_split(rest, test_size=0.2, stratify=labels[rest], random_state=0)
    rows = dict(zip(SPLITS, (training, validation, held_out), strict=True))[split]
    return Labelled(torch.from_numpy(table.data[rows]).float(), torch.from_numpy(labels[rows]).long())
