"""What all augmentations have in common."""

from typing import Protocol

import torch
from torch import Tensor


class Augmentation(Protocol):
    def __call__(
        self, pixels: Tensor, generator: torch.Generator, sizes: Tensor | None = None, copies: int = 1
    ) -> Tensor:
        """`copies` views of each image, as floats: all first views, then all second ones, and so on.

        Args:
            pixels: (B, C, H, W), uint8 or floats from 0 to 1.
            generator: the only source of random numbers.
            sizes: (B, 2), the height and width that each image had before it was squeezed onto H×W.
        """


def compose(*augmentations: Augmentation) -> Augmentation:
    """The augmentations, one after another. The first gets the sizes and makes the copies."""
    if not augmentations:
        raise ValueError("compose needs at least one augmentation")

    def augment(
        pixels: Tensor, generator: torch.Generator, sizes: Tensor | None = None, copies: int = 1
    ) -> Tensor:
        images = augmentations[0](pixels, generator, sizes, copies)
        for augmentation in augmentations[1:]:
            images = augmentation(images, generator)
        return images

    return augment


def float_copies(pixels: Tensor, copies: int) -> Tensor:
    """The batch `copies` times over, as floats from 0 to 1."""
    images = pixels / 255 if pixels.dtype == torch.uint8 else pixels
    return images if copies == 1 else images.repeat(copies, 1, 1, 1)
