"""Small labelled images that any encoder can partly tell apart."""

import numpy as np
from PIL import Image

COLORS = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [0, 1, 1], [1, 0, 1]])


def tints(per_class, seed, classes=6, noise=30):
    """uint8 (N, 8, 8, 3) and labels (N,). A class is a colour, and each image deviates from it by `noise`."""
    random = np.random.default_rng(seed)
    labels = np.arange(classes).repeat(per_class)
    colors = 80 + 100 * COLORS[labels] + random.normal(0, noise, (len(labels), 3))
    images = colors[:, None, None] + random.normal(0, 10, (len(labels), 8, 8, 3))
    return images.clip(0, 255).astype(np.uint8), labels


def write_folder(root, images, labels, names="abcdef"):
    for row, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / names[label] / f"{row:03}.png")
