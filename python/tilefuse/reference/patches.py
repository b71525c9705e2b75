"""Cutting images into patches."""

from torch import Tensor


def patch_grid(images: Tensor, patch_size: int) -> Tensor:
    """(B, C, H, W) -> (B, L, C, P, P), the patches in row-major order."""
    batch, channels, height, width = images.shape
    rows, columns = height // patch_size, width // patch_size
    grid = images.reshape(batch, channels, rows, patch_size, columns, patch_size)
    return grid.permute(0, 2, 4, 1, 3, 5).flatten(1, 2)


def patchify(images: Tensor, patch_size: int) -> Tensor:
    """(B, C, H, W) -> (B, L, P*P*C), each patch in (row, column, channel) order, as MAE predicts it."""
    return patch_grid(images, patch_size).movedim(2, -1).flatten(2)
