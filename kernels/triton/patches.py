"""Images read and written in place as rows of patches. Tokens are the case of patches one pixel wide."""

from typing import Any, NamedTuple

from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.tiles import to_int64


class Patches(NamedTuple):
    """(batch, length, width), as one argument of a kernel. The patches' side is a separate constant."""

    data: Any
    length: int
    width: int
    across: int  # patches side by side
    batch_stride: int
    channel_stride: int
    row_stride: int
    column_stride: int


def of_images(images: Tensor, side: int) -> Patches:
    _, channels, height, width = images.shape
    across = width // side
    return Patches(images, height // side * across, channels * side * side, across, *images.stride())


def of_tokens(tokens: Tensor) -> Patches:
    _, length, width = tokens.shape
    batch_stride, row_stride, channel_stride = tokens.stride()
    return Patches(tokens, length, width, 1, batch_stride, channel_stride, row_stride, 0)


@triton.jit
def locate(
    patches: Patches,
    sample: tl.tensor,
    places: tl.tensor,
    channels: tl.tensor,
    pixels: tl.tensor,
    SIDE: tl.constexpr,
) -> tl.tensor:
    """Pointers to a tile with a row for each of `places`, and a column for each of `channels` and `pixels`.

    `pixels` count row by row, and wrap. The compiler finds the vectors only if they come unwrapped.
    """
    corners = to_int64(sample) * patches.batch_stride
    corners += to_int64(places // patches.across) * SIDE * patches.row_stride
    corners += to_int64(places % patches.across) * SIDE * patches.column_stride
    within = to_int64(channels) * patches.channel_stride
    if SIDE > 1:
        within += (
            to_int64(pixels // SIDE % SIDE) * patches.row_stride
            + to_int64(pixels % SIDE) * patches.column_stride
        )
    return patches.data + corners[:, None] + within[None, :]


@triton.jit
def locate_planar(
    patches: Patches, sample: tl.tensor, places: tl.tensor, columns: tl.tensor, SIDE: tl.constexpr
) -> tl.tensor:
    """`locate`, for columns in a convolution's order: (channel, row, column)."""
    return locate(patches, sample, places, columns // (SIDE * SIDE), columns, SIDE)
