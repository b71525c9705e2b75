"""Figures of a ViT's per-patch attention and features."""

from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from tilefuse.pictures.grid import denormalize, image_grid


def attention(images: Tensor, maps: Tensor, encoder: Any = None) -> Figure:
    """Normalised images beside each head's attention (B, heads, h, w), scaled to a maximum of 1."""
    heat = maps / maps.amax((2, 3), keepdim=True)
    heads = {f"head {index + 1}": head for index, head in enumerate(heat.unbind(1))}
    return image_grid("Attention in the last block", {"image": denormalize(images, encoder)} | heads)


def principal_components(images: Tensor, features: Tensor, encoder: Any = None) -> Figure:
    """Normalised images beside the first three principal components of all their patches (B, D, h, w).

    The PCA is fitted to all images together, so that colours are comparable between them.
    """
    rows = features.detach().float().cpu().movedim(1, -1).flatten(0, 2)
    rows = (rows - rows.mean(0)).nan_to_num()
    scores = rows @ torch.linalg.eigh(rows.T @ rows).eigenvectors[:, -3:].flip(1)
    low, high = scores.quantile(torch.tensor([0.02, 0.98]), dim=0)  # robust to outliers
    scaled = ((scores - low) / (high - low).clamp(min=1e-12)).clamp(0, 1)
    maps = scaled.unflatten(0, (len(features), *features.shape[2:])).movedim(-1, 1)
    columns = {"image": denormalize(images, encoder), "first component": maps[:, 0], "three, as RGB": maps}
    return image_grid("PCA of the patch features", columns)
