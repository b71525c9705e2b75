"""Tiles (B, N, C, side, side) cropped from images, and augmentations that remove low-level shortcuts."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

_MIN_STD = 0.05  # about 3 grey levels after normalisation; avoids amplifying a flat tile's noise


def random_integers(count: int, shape: tuple[int, ...], generator: torch.Generator, like: Tensor) -> Tensor:
    """Uniform integers in [0, count), on the device of `like`."""
    return torch.randint(count, shape, generator=generator, device=generator.device).to(like.device)


def grid_corners(count: int, stride: int, device: torch.device) -> Tensor:
    """The (top, left) corners of a count×count grid of cells, in row-major order: (count², 2)."""
    steps = stride * torch.arange(count, device=device)
    return torch.cartesian_prod(steps, steps)


def crop_tiles(images: Tensor, corners: Tensor, side: int) -> Tensor:
    """Crops tiles from images (B, C, H, W). `corners` (B, N, C or 1, 2) are (top, left), per channel."""
    batch, channels = (torch.arange(count, device=images.device) for count in images.shape[:2])
    windows = images.unfold(2, side, 1).unfold(3, side, 1)
    return windows[batch[:, None, None], channels, corners[..., 0], corners[..., 1]]


def standardize_tiles(tiles: Tensor) -> Tensor:
    """Removes each channel's mean and each tile's contrast, which would identify adjacent tiles."""
    centred = tiles - tiles.mean((-2, -1), keepdim=True)
    return centred * (centred.square().mean((-3, -2, -1), keepdim=True) + _MIN_STD**2).rsqrt()


def drop_colors(tiles: Tensor, probability: float, generator: torch.Generator) -> Tensor:
    """With this probability, a tile keeps one random channel and the others become weak noise.

    Otherwise chromatic aberration, which shifts the channels against each other, reveals a tile's position.
    """
    kept = random_integers(3, (*tiles.shape[:2], 1, 1, 1), generator, tiles)
    dropped = kept != torch.arange(3, device=tiles.device)[:, None, None]
    noise = torch.randn(tiles.shape, generator=generator, device=generator.device).to(tiles)
    weak_noise = noise * tiles.std((-2, -1), keepdim=True).gather(2, kept) / 100
    return weak_noise.where(dropped & _random_tile_mask(probability, tiles, generator), tiles)


def pixelate(tiles: Tensor, probability: float, generator: torch.Generator) -> Tensor:
    """With this probability, a tile is downsampled, to as little as a tenth of its side, and upsampled."""
    side = tiles.shape[-1]
    areas = torch.rand(tiles.shape[:2], generator=generator, device=generator.device).to(tiles.device)
    sides = (side * (0.01 + 0.99 * areas).sqrt()).long()
    matrices = _resampling_matrices(side, tiles.device)[sides.clamp(max=side - 1), None].to(tiles.dtype)
    return (matrices @ tiles @ matrices.mT).where(_random_tile_mask(probability, tiles, generator), tiles)


@functools.lru_cache(maxsize=4)
def _resampling_matrices(side: int, device: torch.device) -> Tensor:
    """(side, side, side): matrix k resamples a column to k + 1 pixels and back."""
    identity = torch.eye(side, device="cpu")[None, None]
    small = (F.interpolate(identity, (k + 1, side), mode="bilinear", antialias=True) for k in range(side))
    return torch.cat([F.interpolate(x, (side, side), mode="bilinear")[0] for x in small]).to(device)


def _random_tile_mask(probability: float, tiles: Tensor, generator: torch.Generator) -> Tensor:
    uniforms = torch.rand(*tiles.shape[:2], 1, 1, 1, generator=generator, device=generator.device)
    return uniforms.to(tiles.device) < probability
