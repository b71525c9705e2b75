"""Addresses images as rows of patches, with no patchified copy. Tokens are patches of 1×1 pixels."""

from typing import Any, NamedTuple

from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.tiles import to_int64


class Patches(NamedTuple):
    """(batch, length, width), as one argument of a kernel. The patch size is a separate constexpr."""

    data: Any
    length: int
    width: int
    grid_width: int  # patches in a row of the image
    batch_stride: int
    channel_stride: int
    row_stride: int
    column_stride: int


def of_images(images: Tensor, patch_size: int) -> Patches:
    _, channels, height, width = images.shape
    grid_width = width // patch_size
    length = height // patch_size * grid_width
    return Patches(images, length, channels * patch_size**2, grid_width, *images.stride())


def of_tokens(tokens: Tensor) -> Patches:
    _, length, width = tokens.shape
    batch_stride, row_stride, channel_stride = tokens.stride()
    return Patches(tokens, length, width, 1, batch_stride, channel_stride, row_stride, 0)


@triton.jit
def locate(
    patches: Patches,
    sample: tl.tensor,
    indices: tl.tensor,
    channels: tl.tensor,
    pixels: tl.tensor,
    PATCH_SIZE: tl.constexpr,
) -> tl.tensor:
    """Pointers to a tile with a row for each patch index, and a column for each (channel, pixel).

    `pixels` count row by row, modulo a patch's area. Pass them unreduced, or the loads are not vectorised.
    """
    origins = to_int64(sample) * patches.batch_stride
    origins += to_int64(indices // patches.grid_width) * PATCH_SIZE * patches.row_stride
    origins += to_int64(indices % patches.grid_width) * PATCH_SIZE * patches.column_stride
    offsets = to_int64(channels) * patches.channel_stride
    if PATCH_SIZE > 1:
        offsets += (
            to_int64(pixels // PATCH_SIZE % PATCH_SIZE) * patches.row_stride
            + to_int64(pixels % PATCH_SIZE) * patches.column_stride
        )
    return patches.data + origins[:, None] + offsets[None, :]


@triton.jit
def locate_planar(
    patches: Patches, sample: tl.tensor, indices: tl.tensor, columns: tl.tensor, PATCH_SIZE: tl.constexpr
) -> tl.tensor:
    """`locate`, for columns in a convolution's order: (channel, row, column)."""
    return locate(patches, sample, indices, columns // (PATCH_SIZE * PATCH_SIZE), columns, PATCH_SIZE)
