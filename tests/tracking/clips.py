"""Synthetic clips with known motion, and encoders that can track them without training."""

import numpy as np
import torch.nn.functional as F
from PIL import Image
from scipy import ndimage
from torch import nn

from tilefuse.tracking.masks import PALETTE


class Colors(nn.Module):
    """Each cell's mean colour, at strides 2 and 4."""

    def __init__(self):
        super().__init__()
        self.pretrained_cfg = {"input_size": (3, 16, 16)}

    def forward_intermediates(self, images, indices=None, **_):
        return [F.avg_pool2d(images, 2 << index) for index in indices or (0, 1)]


class Patches(Colors):
    """The 3×3 cells around each cell."""

    def forward_intermediates(self, images, indices=None, **_):
        maps = super().forward_intermediates(images, indices)
        return [F.unfold(x, 3, padding=1).unflatten(2, x.shape[2:]) for x in maps]


def squares(index, size=(65, 49)):
    """A frame and its mask: object 3 moves right and object 7 moves up, by 2 pixels a frame."""
    mask = np.zeros(size[::-1], np.uint8)
    mask[4:20, 4 + 2 * index : 20 + 2 * index] = 3
    mask[32 - 2 * index : 46 - 2 * index, 44:60] = 7
    colors = np.zeros((8, 3), np.uint8)
    colors[[0, 3, 7]] = (40, 90, 40), (230, 30, 30), (30, 30, 230)
    return Image.fromarray(colors[mask]), mask


def texture(shift, size=(96, 64)):
    """Smooth noise, translated by `shift` = (x, y) pixels."""
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(*size[::-1], 3)), (3, 3, 0))
    moved = ndimage.shift(noise, (shift[1], shift[0], 0), order=1, mode="grid-wrap")
    return Image.fromarray(np.clip(128 + 50 * moved / noise.std(), 0, 255).astype(np.uint8))


def indexed(ids, palette=PALETTE):
    image = Image.fromarray(np.asarray(ids, np.uint8))
    image.putpalette(palette)
    return image


def write_squares(folder, count=7):
    """frames/f8.png, f9.png, f10.png and so on, and truth/ with the same names."""
    for name in ("frames", "truth"):
        (folder / name).mkdir(parents=True)
    for index in range(count):
        frame, mask = squares(index)
        frame.save(folder / f"frames/f{index + 8}.png")
        indexed(mask, [*PALETTE[:3], *PALETTE[:2:-1]]).save(folder / f"truth/f{index + 8}.png")
