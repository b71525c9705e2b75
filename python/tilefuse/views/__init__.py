"""Batched image augmentations. Each sample gets its own random parameters."""

from tilefuse.views.augmentation import Augmentation, compose
from tilefuse.views.filters import Cutout, Sobel
from tilefuse.views.simple import Tone, Warp, read_at, uniform
from tilefuse.views.view import MEAN, STD, View, cat_views, center_view

__all__ = [
    "MEAN",
    "STD",
    "Augmentation",
    "Cutout",
    "Sobel",
    "Tone",
    "View",
    "Warp",
    "cat_views",
    "center_view",
    "compose",
    "read_at",
    "uniform",
]
