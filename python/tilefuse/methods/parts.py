"""What several methods are made of."""

import copy
from typing import TypeVar

import torch
import torch.distributed as dist
from timm.layers import DropPath, convert_sync_batchnorm
from torch import Tensor, nn

from tilefuse.distributed import or_world
from tilefuse.methods.base import Batch
from tilefuse.views import Augmentation, View

Network = TypeVar("Network", bound=nn.Module)


def augmented(augment: Augmentation, batch: Batch, generator: torch.Generator, copies: int = 1) -> Tensor:
    """Views of a batch that is `(images,)` or `(images, sizes)`: all the first ones, then all the second."""
    return augment(batch[0], generator, batch[1] if len(batch) > 1 else None, copies)


def check_views(color: float, **scales: tuple[float, float]) -> None:
    """Refuses the strength of a colour jitter, or a range of crops' areas, by the option's name."""
    if not 0 <= color <= 2:
        raise ValueError(f"color must be from 0 to 2; got {color}")
    for name, (least, most) in scales.items():
        if not 0 < least <= most <= 1:
            raise ValueError(f"{name} must be two shares above 0, the smaller first; got {least}, {most}")


def jittered_crop(
    size: int,
    scale: tuple[float, float],
    jitter: tuple[float, float, float, float],
    color: float,
    blur: float,
) -> View:
    """SimCLR's kind of view. `color` multiplies the `jitter` of brightness, contrast, saturation and hue."""
    brightness, contrast, saturation, hue = (color * spread for spread in jitter)
    return View(
        size,
        scale=scale,
        jitter=0.8,
        brightness=brightness,
        contrast=contrast,
        saturation=saturation,
        hue=hue,
        grey=0.2,
        blur=blur,
    )


def follower(network: Network) -> Network:
    """A copy that takes no gradient and drops no path, to be kept as a moving average of `network`."""
    twin = copy.deepcopy(network).requires_grad_(False)
    for module in twin.modules():
        if isinstance(module, DropPath):
            module.drop_prob = 0.0
    return twin


def with_global_batch_norm(network: Network) -> Network:
    """On several GPUs, BatchNorm takes the statistics of all. PyTorch cannot do that on CPUs."""
    if or_world(None) is not None and "nccl" in dist.get_backend():
        return convert_sync_batchnorm(network)
    return network
