"""Wraps a convnet or a ViT in a feature pyramid network (FPN)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import FeaturePyramidNetwork

from tilefuse.data.annotations import Size
from tilefuse.evaluation.blocks import Block, block_maps
from tilefuse.evaluation.tuning import prepare_for_bfloat16
from tilefuse.utils.devices import has_fast_bfloat16

_FINEST_STRIDE = 4
_MAX_LEVELS = 4


def nominal_stride(block: Block) -> int:
    """The stride rounded to a power of two, as torchvision's heads assume: 14 counts as 16."""
    return 2 ** round(math.log2(block.stride))


def is_single_scale(blocks: list[Block]) -> bool:
    """Whether all feature maps have the same stride, as in a ViT."""
    return len({block.stride for block in blocks}) == 1


class Pyramid(nn.Module):
    """Images (B, 3, *size) -> {stride: (B, out_channels, H / stride, W / stride)}, finest first.

    A convnet contributes its last feature map at each stride. A ViT's last map is resampled to three
    strides, as in ViTDet.
    """

    def __init__(self, encoder: nn.Module, blocks: list[Block], size: Size, device: torch.device) -> None:
        super().__init__()
        last, coarsest = blocks[-1], nominal_stride(blocks[-1])
        if is_single_scale(blocks):
            middle = max(coarsest, 2 * _FINEST_STRIDE)
            levels = dict.fromkeys((middle // 2, middle, middle * 2), last)
        else:
            levels = {max(nominal_stride(block), _FINEST_STRIDE): block for block in blocks}
        self.levels = dict(sorted(levels.items())[-_MAX_LEVELS:])
        self.blocks = list(dict.fromkeys(self.levels.values()))
        self.size = size
        self.inner_size = size[0] // coarsest * last.stride, size[1] // coarsest * last.stride
        self.encoder = encoder
        _set_input_size(encoder, self.inner_size)
        self.use_bfloat16 = has_fast_bfloat16(device)
        if self.use_bfloat16:
            prepare_for_bfloat16(encoder, device)
        self.out_channels = min(max(last.shape[0] // 32 * 8, 64), 256)
        # With BatchNorm, one learning rate suits feature maps of any magnitude.
        widths = [block.shape[0] for block in self.levels.values()]
        self.fpn = FeaturePyramidNetwork(widths, self.out_channels, norm_layer=nn.BatchNorm2d)

    def encode(self, images: Tensor) -> list[Tensor]:
        """The encoder's own maps, finest first."""
        images = _resized(images, self.inner_size).contiguous(memory_format=torch.channels_last)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.use_bfloat16):
            return block_maps(self.encoder, images, self.blocks, norm=True)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = dict(zip(self.blocks, self.encode(images), strict=True))
        height, width = self.size
        levels = self.levels.items()
        return self.fpn(
            {str(x): _resized(maps[block].float(), (height // x, width // x)) for x, block in levels}
        )


def _resized(maps: Tensor, size: Size) -> Tensor:
    return maps if maps.shape[-2:] == size else F.interpolate(maps, size, mode="bilinear")


def _set_input_size(module: Any, size: Size) -> None:
    """Has timm resample the position embeddings of a transformer built for a fixed input size."""
    if not hasattr(module, "set_input_size"):
        for child in module.children():
            _set_input_size(child, size)
    elif not getattr(module, "dynamic_img_size", False):
        module.set_input_size(img_size=size)
