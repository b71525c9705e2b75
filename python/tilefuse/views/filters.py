"""Two more of the augmentations that SimCLR's paper compares. They take any number of channels."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tilefuse.views.augmentation import float_copies


def _check_fractions(augmentation: "Cutout | Sobel") -> None:
    for name, value in vars(augmentation).items():
        if not 0 <= value <= 1:
            raise ValueError(f"{name} must be from 0 to 1; got {value}")


def _draw(images: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Uniform numbers (count, B, 1, 1, 1), on the images' device."""
    return torch.rand(count, len(images), 1, 1, 1, generator=generator, device=generator.device).to(
        images.device
    )


@dataclass(frozen=True)
class Cutout:
    """Sets a random rectangle to 0, the mean colour after a `View`: (B, C, H, W) -> (copies·B, C, H, W).

    DeVries and Taylor, 2017, "Improved Regularization of Convolutional Neural Networks with Cutout".
    As there, its centre may lie anywhere, so the border may cut it.

    Attributes:
        probability: The chance that a view gets one.
        size: Its sides, as a fraction of the image's.

    Example:
        >>> import torch
        >>> from tilefuse.views import Cutout
        >>> views = Cutout(probability=1.0)(torch.ones(4, 1, 8, 8), torch.Generator())
        >>> bool(views.flatten(1).amin(1).eq(0).all())
        True
    """

    probability: float = 0.5
    size: float = 0.5

    def __post_init__(self) -> None:
        _check_fractions(self)

    def __call__(
        self, pixels: Tensor, generator: torch.Generator, sizes: Tensor | None = None, copies: int = 1
    ) -> Tensor:
        images = float_copies(pixels, copies)
        chance, y, x = _draw(images, 3, generator)
        rows, columns = ((torch.arange(n, device=images.device) + 0.5) / n for n in images.shape[2:])
        inside = ((rows[:, None] - y).abs() < self.size / 2) & ((columns - x).abs() < self.size / 2)
        return images * ~(inside & (chance < self.probability))


@dataclass(frozen=True)
class Sobel:
    """Replaces each channel by the size of its gradient: (B, C, H, W) -> (copies·B, C, H, W).

    A step from 0 to 1 gives 1 on both of its sides. The border is repeated, so it makes no edge.

    Attributes:
        probability: The chance that a view is filtered.

    Example:
        >>> import torch
        >>> from tilefuse.views import Sobel
        >>> Sobel(probability=1.0)(torch.tensor([[[[0.0, 0, 1, 1]]]]), torch.Generator()).flatten()
        tensor([0., 1., 1., 0.])
    """

    probability: float = 0.5

    def __post_init__(self) -> None:
        _check_fractions(self)

    def __call__(
        self, pixels: Tensor, generator: torch.Generator, sizes: Tensor | None = None, copies: int = 1
    ) -> Tensor:
        images = float_copies(pixels, copies)
        padded = F.pad(images, (1, 1, 1, 1), mode="replicate")
        across, down = padded[..., 2:] - padded[..., :-2], padded[..., 2:, :] - padded[..., :-2, :]
        across = across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]
        down = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]
        return torch.where(_draw(images, 1, generator)[0] < self.probability, across.hypot(down) / 4, images)
