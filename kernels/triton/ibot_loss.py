"""The weight of each masked patch in iBOT's mean over the images."""

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.launch import Settings, Table, launch
from tilefuse.kernels.tiles import block_range, load_scalar
from tilefuse.utils.dtypes import empty_float32

_TILES = Table(Settings(4, 1, BLOCK=512))


def patch_weights(mask: Tensor, patches: int, divisor: int) -> Tensor:
    counts = mask.sum(tuple(range(1, mask.ndim)), dtype=torch.int32)
    weights = empty_float32(mask, patches)
    launch(_patch_weights_kernel, (mask.shape[0],), _TILES, counts, weights, patches, float(divisor))
    return weights


@triton.jit
def _patch_weights_kernel(
    counts: tl.tensor, weights: tl.tensor, patches: int, divisor: float, BLOCK: tl.constexpr
) -> None:
    """A program writes one image's weights, which follow those of all earlier images."""
    image, earlier = tl.program_id(0), tl.zeros((BLOCK,), tl.int32)
    for block in range(tl.cdiv(image, BLOCK)):
        images = block_range(block, BLOCK)
        earlier += tl.load(counts + images, mask=images < image, other=0)
    first, count = tl.sum(earlier), tl.load(counts + image)
    weight = tl.div_rn(tl.full((BLOCK,), 1.0, tl.float32), count.to(tl.float32) * load_scalar(divisor))
    for block in range(tl.cdiv(count, BLOCK)):
        offsets = block_range(block, BLOCK)
        tl.store(weights + first + offsets, weight, mask=(offsets < count) & (first + offsets < patches))
