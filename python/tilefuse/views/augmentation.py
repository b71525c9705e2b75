"""The interface of an augmentation, and composition."""

from typing import Protocol

import torch
from torch import Tensor


class Augmentation(Protocol):
    """Any callable `(pixels, generator, sizes=None, copies=1)` that returns random views of a batch.

    Example:
        >>> import torch
        >>> def add_noise(pixels, generator, sizes=None, copies=1):
        ...     images = pixels.repeat(copies, 1, 1, 1)
        ...     return images + 0.1 * torch.randn(images.shape, generator=generator)
        >>> add_noise(torch.rand(4, 1, 8, 8), torch.Generator(), copies=2).shape
        torch.Size([8, 1, 8, 8])
    """

    def __call__(
        self, pixels: Tensor, generator: torch.Generator, sizes: Tensor | None = None, copies: int = 1
    ) -> Tensor:
        """Makes `copies` random views of each image.

        Args:
            pixels: (B, C, H, W), uint8 or floats in [0, 1].
            generator: The only source of random numbers.
            sizes: (B, 2), each image's original height and width, before it was resized to H×W.
            copies: The number of views per image.

        Returns:
            Floats (copies·B, C, h, w). Rows k, B + k, ... are the views of image k.
        """


def compose(*augmentations: Augmentation) -> Augmentation:
    """Chains augmentations. Only the first receives `sizes` and `copies`.

    Example:
        >>> import torch
        >>> from tilefuse.views import Tone, Warp, compose
        >>> augment = compose(Warp(degrees=15), Tone(noise=0.05))
        >>> augment(torch.rand(4, 1, 8, 8), torch.Generator(), copies=2).shape
        torch.Size([8, 1, 8, 8])
    """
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
    """Converts the batch to floats in [0, 1] and repeats it `copies` times."""
    images = pixels / 255 if pixels.dtype == torch.uint8 else pixels
    return images if copies == 1 else images.repeat(copies, 1, 1, 1)
