"""What several methods are made of."""

import copy
from typing import TypeVar

import torch
import torch.distributed as dist
from timm.layers import DropPath, convert_sync_batchnorm
from torch import Tensor, nn

from tilefuse.encoders.channels import ChannelEncoder
from tilefuse.methods.base import Batch, Method
from tilefuse.utils.distributed import or_world
from tilefuse.views import Augmentation, View

Network = TypeVar("Network", bound=nn.Module)


def sizes_of(batch: Batch) -> Tensor | None:
    """A batch is `(images,)` or `(images, sizes)`."""
    return batch[1] if len(batch) > 1 else None


def augmented(
    augment: Augmentation,
    batch: Batch,
    generator: torch.Generator,
    copies: int = 1,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Views of a batch's images: all the first ones, then all the second. Only a plain View takes `dtype`."""
    if type(augment) is View:
        return augment(batch[0], generator, sizes_of(batch), copies, dtype=dtype)
    return augment(batch[0], generator, sizes_of(batch), copies)


def input_dtype(method: Method) -> torch.dtype | None:
    """The dtype for views that only the encoder reads. A ChannelEncoder converts them to Lab first."""
    return None if isinstance(method.encoder, ChannelEncoder) else method.view_dtype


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
