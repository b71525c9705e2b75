"""Small data sets in which each image can be identified by its pixels."""

import numpy as np
import torch
from PIL import Image

from tilefuse.data import ordered_batches


def save(path, shade=100, size=(6, 4)):
    """An image of one shade. It is a PNG whatever its name, so that the shade is exact."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, shade).save(path, "PNG")


def tree(root, *names):
    """Image k has the shade 100 + k."""
    for number, name in enumerate(names):
        save(root / name, 100 + number)
    return root


def everything(images, side=8, workers=0):
    """The pixels, sizes and indices of one pass."""
    batches = ordered_batches(images, 50, side=side, workers=workers)
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def shades(pixels):
    return pixels[:, 0, 0, 0].tolist()


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
