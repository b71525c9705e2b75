"""Labelled images as arrays, and a frozen encoder's features of them."""

import hashlib
from pathlib import Path

import numpy as np
import torch
from torch import nn

from tilefuse.data import Images, open_data, ordered_batches
from tilefuse.evaluation.encoding import features
from tilefuse.utils.files import staged

Split = tuple[np.ndarray, np.ndarray]


def read_images(path: Path, side: int) -> tuple[Split, Split]:
    """Returns the training and test sets, each as uint8 pixels (N, H, W, 3) and labels."""
    train, test = open_data(path)
    if test is None or train.labels is None or test.labels is None:
        raise ValueError(f"{path} must hold training and test images, both with labels")
    return _arrays(train, side), _arrays(test, side)


def _arrays(images: Images, side: int) -> Split:
    pixels, _, rows = map(torch.cat, zip(*ordered_batches(images, 1024, side=side), strict=True))
    return pixels.permute(0, 2, 3, 1).contiguous().numpy(), images.labels[rows].numpy()


def cached_features(encoder: nn.Module, pixels: np.ndarray, size: int, cache: Path) -> np.ndarray:
    """Returns (N, D) features. The cache key hashes the weights, the size and the pixels."""
    digest = hashlib.sha256(f"{size} {pixels.shape}".encode())
    for values in (*(x.numpy(force=True) for x in encoder.state_dict().values()), pixels):
        digest.update(values.tobytes())
    file = cache / f"{digest.hexdigest()[:32]}.npy"
    if not file.exists():
        cache.mkdir(parents=True, exist_ok=True)
        rows, _ = features(encoder, open_data(pixels).train, batch_size=64, image_size=size)
        with staged(cache) as stage:
            np.save(stage / file.name, rows.numpy())
    return np.load(file)
