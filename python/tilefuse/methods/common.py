"""Helpers used by several methods."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from timm.layers import DropPath, convert_sync_batchnorm
from torch import Tensor, nn

from tilefuse.encoders.batch_norm import freeze_statistics
from tilefuse.encoders.channels import ChannelEncoder
from tilefuse.encoders.inference import normalization
from tilefuse.methods.base import Batch, Method
from tilefuse.utils.distributed import group_or_world
from tilefuse.views import Augmentation, View

Network = TypeVar("Network", bound=nn.Module)


def sizes_of(batch: Batch) -> Tensor | None:
    """The original image sizes (B, 2) of a batch `(images, sizes)`, or None for `(images,)`."""
    return batch[1] if len(batch) > 1 else None


def augment_batch(
    augment: Augmentation,
    batch: Batch,
    generator: torch.Generator,
    copies: int = 1,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns (copies·B, C, H, W): all first views, then all second views. `dtype` applies to a View only."""
    if type(augment) is View:
        return augment(batch[0], generator, sizes_of(batch), copies, dtype=dtype)
    return augment(batch[0], generator, sizes_of(batch), copies)


def input_dtype(method: Method) -> torch.dtype | None:
    """The dtype for views that only the encoder reads. A ChannelEncoder needs float32 to convert to Lab."""
    return None if isinstance(method.encoder, ChannelEncoder) else method.view_dtype


def jittered_crop(
    size: int,
    scale: tuple[float, float],
    jitter: tuple[float, float, float, float],
    color: float,
    blur: float,
    encoder: Any = None,
) -> View:
    """SimCLR's views for `encoder`. `color` scales `jitter`: (brightness, contrast, saturation, hue)."""
    brightness, contrast, saturation, hue = (color * strength for strength in jitter)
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
        **normalization(encoder),
    )


def ema_copy(network: Network) -> Network:
    """A frozen copy with no stochastic depth, to hold an exponential moving average of `network`."""
    ema = copy.deepcopy(network).requires_grad_(False)
    for module in ema.modules():
        if isinstance(module, DropPath):
            module.drop_prob = 0.0
    return ema


def with_sync_batch_norm(network: Network) -> Network:
    """Converts to SyncBatchNorm when training on several GPUs. PyTorch does not support it on CPUs."""
    if group_or_world(None) is not None and "nccl" in dist.get_backend():
        frozen = [name for name, x in network.named_modules() if hasattr(x, "frozen_statistics")]
        network = convert_sync_batchnorm(network)
        for name in frozen:
            freeze_statistics(network.get_submodule(name))
    return network


@contextlib.contextmanager
def without_gradients(parameters: Sequence[Tensor], compute: bool = False) -> Iterator[None]:
    """These parameters get no gradient. With `compute`, or under DDP, it is computed and then dropped."""
    compute = compute or (dist.is_available() and dist.is_initialized())  # DDP waits for every gradient
    try:
        for parameter in parameters:
            parameter.requires_grad_(compute)
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_().grad = None
