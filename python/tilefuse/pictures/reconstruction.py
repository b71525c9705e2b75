"""Figures of a masked autoencoder's reconstructions."""

from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from tilefuse.pictures.grid import denormalize, image_grid
from tilefuse.reference.patches import patchify


def unpatchify(patches: Tensor, patch_size: int, height: int) -> Tensor:
    """(B, L, P*P*C) -> (B, C, height, W)."""
    tiles = patches.unflatten(2, (patch_size, patch_size, -1)).unflatten(1, (height // patch_size, -1))
    return tiles.permute(0, 5, 1, 3, 2, 4).flatten(4, 5).flatten(2, 3)


def reconstructions(
    images: Tensor, prediction: Tensor, mask: Tensor, patch_size: int, norm_pix: bool, encoder: Any = None
) -> Figure:
    """Masked, rebuilt, pasted and original images. The arguments are those of `tilefuse.masked_mse`."""
    title = f"{mask[0].sum()} of {mask.shape[1]} patches hidden"
    if norm_pix:  # each patch's mean and variance come from the original, so the title says so
        variance, mean = torch.var_mean(patchify(images, patch_size), dim=-1, keepdim=True)
        prediction = prediction * (variance + 1e-6).sqrt() + mean
        title += "; brightness and contrast given"
    height, original = images.shape[2], denormalize(images, encoder)
    rebuilt = denormalize(unpatchify(prediction, patch_size, height), encoder)
    hidden = unpatchify(mask[..., None].expand_as(prediction), patch_size, height)
    columns = {
        "masked": original.masked_fill(hidden, 0.5),
        "rebuilt": rebuilt,
        "pasted": rebuilt.where(hidden, original),
        "original": original,
    }
    return image_grid(title, columns)
