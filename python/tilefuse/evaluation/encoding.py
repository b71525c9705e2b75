"""Extracts an encoder's features."""

from typing import Any

import torch
from torch import Tensor, nn

from tilefuse.data import Images, open_data
from tilefuse.encoders.inference import Preprocessing, check_features, encode_batches, explain_input_errors
from tilefuse.encoders.sources import Source, as_encoder, load_encoder
from tilefuse.utils.private_apis import BATCH_NORM


@torch.no_grad()
def features(
    encoder: Source, images: Any, *, batch_size: int = 128, image_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Extracts an encoder's features for every readable image, in order.

    The encoder runs on its own device, in eval mode, and its training mode is restored afterwards. Its timm
    `pretrained_cfg` sets the input size, crop and normalisation. Without one, ImageNet's mean and std apply.

    Args:
        encoder: A module that maps (B, 3, S, S) to (B, D), or any other source of `load_encoder`.
        images: N `Images`, or anything that `tilefuse.data.open_data` takes. Its training split is used.
        batch_size: The number of images per forward pass.
        image_size: S. Overrides `pretrained_cfg`, and is required without it.

    Returns:
        The float32 features (M, D) of the M <= N readable images, and their indices in `images` (M,).
        Both are on the CPU.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from tilefuse.data import open_data
        >>> from tilefuse.evaluation import features
        >>> encoder = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 16))
        >>> images = open_data(torch.rand(5, 3, 8, 8)).train
        >>> embeddings, indices = features(encoder, images, image_size=8)
        >>> embeddings.shape, indices
        (torch.Size([5, 16]), tensor([0, 1, 2, 3, 4]))
    """
    model = as_encoder(encoder) if isinstance(encoder, nn.Module) else load_encoder(encoder)
    images = images if isinstance(images, Images) else open_data(images).train
    embeddings, count = torch.empty(0, 0), 0
    read_indices: list[Tensor] = []
    preprocessing = Preprocessing.from_encoder(model, image_size)
    for (output,), indices in encode_batches(model, images, preprocessing, batch_size):
        if not read_indices:  # preallocate: concatenating at the end would double the memory
            embeddings = torch.empty(len(images), output.shape[1])
        embeddings[count : count + len(output)] = output
        count += len(output)
        read_indices.append(indices)
    if not read_indices:
        raise ValueError(f"none of the {len(images)} images can be read")
    return embeddings[:count], torch.cat(read_indices)


@torch.no_grad()
def feature_width(encoder: nn.Module, size: int, device: torch.device) -> int:
    """Finds D by a forward pass on noise, which also catches a broken encoder early."""
    noise = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    with explain_input_errors(f"RGB images of {size} pixels"):
        output = encoder.eval()(noise.to(device))
    check_features(output, len(noise))
    return output.shape[1]


@torch.no_grad()
def calibrate(model: nn.Module, arguments: tuple[Tensor, ...]) -> None:
    """Sets every BatchNorm's running statistics to those of one batch, and switches to eval mode.

    This makes an untrained encoder a fair baseline: with the initial statistics, its features barely differ
    between images.

    Args:
        model: The module, which is modified in place.
        arguments: The inputs of the one forward pass, `model(*arguments)`.

    Example:
        >>> import torch
        >>> from tilefuse.evaluation import calibrate
        >>> norm = torch.nn.BatchNorm1d(1)
        >>> calibrate(norm, (torch.tensor([[3.0], [5.0], [7.0]]),))
        >>> norm.running_mean, norm.running_var, norm.training
        (tensor([5.]), tensor([4.]), False)
    """
    momenta = {norm: norm.momentum for norm in model.modules() if isinstance(norm, BATCH_NORM)}
    for norm in momenta:
        norm.momentum = 1.0
    try:
        model.train()(*arguments)
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
    model.eval()
