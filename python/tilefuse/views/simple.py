"""Augmentations that keep the image size and take any number of channels, such as for digits."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tilefuse.views.augmentation import float_copies


def uniform(shape: tuple[int, ...], bound: float, generator: torch.Generator) -> Tensor:
    """Samples uniformly from [-bound, bound), on the generator's device.

    Example:
        >>> import torch
        >>> from tilefuse.views import uniform
        >>> x = uniform((2, 3), 0.5, torch.Generator())
        >>> x.shape, bool(x.abs().max() <= 0.5)
        (torch.Size([2, 3]), True)
    """
    return bound * (2 * torch.rand(shape, generator=generator, device=generator.device) - 1)


def _check_bounds(bounds: "Warp | Tone", factor: str) -> None:
    for name, value in vars(bounds).items():
        if not math.isfinite(value):
            raise ValueError(f"{name} must be finite; got {value}")
        if name == factor and value <= 0:
            raise ValueError(f"{name} is a factor above 0, and 1 changes nothing; got {value}")


@dataclass(frozen=True)
class Warp:
    """A random affine transform with zero padding: (B, C, H, W) -> (copies·B, C, H, W).

    Attributes:
        shift: The maximum translation along each axis, in pixels.
        degrees: The maximum rotation in either direction.
        zoom: Each axis is scaled by a log-uniform factor in [1 / zoom, zoom].
        shear: The maximum horizontal shear, in pixels per row.

    Example:
        >>> import torch
        >>> from tilefuse.views import Warp
        >>> Warp(shift=1, degrees=10)(torch.rand(4, 1, 8, 8), torch.Generator(), copies=2).shape
        torch.Size([8, 1, 8, 8])
    """

    shift: float = 0.0
    degrees: float = 0.0
    zoom: float = 1.0
    shear: float = 0.0

    def __post_init__(self) -> None:
        _check_bounds(self, factor="zoom")

    def points(self, count: int, size: tuple[int, int], generator: torch.Generator) -> Tensor:
        """Draws `count` sampling grids for `read_at`: (count, H, W, 2)."""
        angle = uniform((count,), math.radians(self.degrees), generator)
        zoom_x, zoom_y = uniform((2, count), math.log(self.zoom), generator).exp()
        shear = uniform((count,), self.shear, generator)
        shift = uniform((count, 1, 1, 2), self.shift, generator)

        x_axis = torch.stack([angle.cos(), angle.sin()], dim=1)
        y_axis = torch.stack([-angle.sin(), angle.cos()], dim=1) + shear[:, None] * x_axis
        y, x = (torch.arange(length, device=generator.device) - (length - 1) / 2 for length in size)
        columns = (zoom_x[:, None] * x_axis)[:, None, None] * x[:, None]  # (count, 1, W, 2)
        rows = (zoom_y[:, None] * y_axis)[:, None, None] * y[:, None, None]  # (count, H, 1, 2)
        return columns + (rows + shift)

    def __call__(
        self, pixels: Tensor, generator: torch.Generator, sizes: Tensor | None = None, copies: int = 1
    ) -> Tensor:
        images = float_copies(pixels, copies)
        count, _, height, width = images.shape
        return read_at(images, self.points(count, (height, width), generator))


def read_at(images: Tensor, points: Tensor) -> Tensor:
    """Samples images bilinearly with zero padding: `F.grid_sample`, with coordinates in pixels.

    Args:
        images: (B, C, H, W).
        points: (B, h, w, 2), as (x, y) offsets in pixels from the image centre.

    Returns:
        (B, C, h, w).

    Example:
        >>> import torch
        >>> from tilefuse.views import read_at
        >>> image = torch.tensor([[[[0.0, 1.0], [2.0, 3.0]]]])
        >>> read_at(image, torch.tensor([[[[0.0, 0.0], [0.5, -0.5]]]]))  # the centre; the top right pixel
        tensor([[[[1.5000, 1.0000]]]])
    """
    half = images.new_tensor([images.shape[3], images.shape[2]]) / 2
    return F.grid_sample(images, points.to(images) / half, align_corners=False)


@dataclass(frozen=True)
class Tone:
    """Random contrast, brightness and noise, clamped to [0, 1]: (B, C, H, W) -> (copies·B, C, H, W).

    Attributes:
        contrast: `pixel - 0.5` is scaled by a log-uniform factor in [1 / contrast, contrast].
        brightness: The maximum offset added to a whole image, in either direction.
        noise: The maximum uniform noise added to each pixel, in either direction.

    Example:
        >>> import torch
        >>> from tilefuse.views import Tone
        >>> views = Tone(brightness=0.1)(torch.full((4, 1, 8, 8), 0.5), torch.Generator())
        >>> views.shape, bool((views - 0.5).abs().max() <= 0.1)
        (torch.Size([4, 1, 8, 8]), True)
    """

    contrast: float = 1.0
    brightness: float = 0.0
    noise: float = 0.0

    def __post_init__(self) -> None:
        _check_bounds(self, factor="contrast")

    def __call__(
        self, pixels: Tensor, generator: torch.Generator, sizes: Tensor | None = None, copies: int = 1
    ) -> Tensor:
        images = float_copies(pixels, copies)
        per_image = (len(images), 1, 1, 1)
        gain = uniform(per_image, math.log(self.contrast), generator).exp().to(images)
        offset = uniform(per_image, self.brightness, generator) + uniform(images.shape, self.noise, generator)
        return ((images - 0.5) * gain + 0.5 + offset.to(images)).clamp(0, 1)
