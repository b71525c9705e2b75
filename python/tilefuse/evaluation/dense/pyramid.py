"""A convnet or a ViT as a feature pyramid, on which both tasks' heads stand."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import FeaturePyramidNetwork

from tilefuse.data.scenes import Size
from tilefuse.evaluation.blocks import Block, block_maps
from tilefuse.evaluation.tuning import prepare_for_bfloat16
from tilefuse.utils.devices import quick_in_bfloat16

_FINEST = 4  # stride
_LEVELS = 4


def nominal_stride(block: Block) -> int:
    """A power of two, as torchvision's heads assume. Patches of 14 pixels count as 16."""
    return 2 ** round(math.log2(block.stride))


def is_plain(blocks: list[Block]) -> bool:
    """Whether all maps have one scale, as a ViT's do."""
    return len({block.stride for block in blocks}) == 1


class Pyramid(nn.Module):
    """Images of `size` to maps of `out_channels`, by level, finest first.

    A convnet gives its last map at each stride. A ViT's last map is resampled to three strides, as in ViTDet.
    """

    def __init__(self, encoder: nn.Module, blocks: list[Block], size: Size, device: torch.device) -> None:
        super().__init__()
        last, coarsest = blocks[-1], nominal_stride(blocks[-1])
        if is_plain(blocks):
            middle = max(coarsest, 2 * _FINEST)
            levels = dict.fromkeys((middle // 2, middle, middle * 2), last)
        else:
            levels = {max(nominal_stride(block), _FINEST): block for block in blocks}
        self.levels = dict(sorted(levels.items())[-_LEVELS:])
        self.blocks = list(dict.fromkeys(self.levels.values()))
        self.size = size
        self.inner_size = size[0] // coarsest * last.stride, size[1] // coarsest * last.stride
        self.encoder = encoder
        _accept_size(encoder, self.inner_size)
        self.mixed = quick_in_bfloat16(device)
        if self.mixed:
            prepare_for_bfloat16(encoder, device)
        self.out_channels = min(max(last.shape[0] // 32 * 8, 64), 256)
        # The norms let one learning rate suit maps of any scale.
        widths = [block.shape[0] for block in self.levels.values()]
        self.fpn = FeaturePyramidNetwork(widths, self.out_channels, norm_layer=nn.BatchNorm2d)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        images = _resized(images, self.inner_size).contiguous(memory_format=torch.channels_last)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.mixed):
            found = block_maps(self.encoder, images, self.blocks, norm=True)
        maps = dict(zip(self.blocks, found, strict=True))
        height, width = self.size
        levels = self.levels.items()
        return self.fpn(
            {str(x): _resized(maps[block].float(), (height // x, width // x)) for x, block in levels}
        )


def _resized(maps: Tensor, size: Size) -> Tensor:
    return maps if maps.shape[-2:] == size else F.interpolate(maps, size, mode="bilinear")


def _accept_size(module: Any, size: Size) -> None:
    """timm resamples the positions of a transformer that was built for one size."""
    if not hasattr(module, "set_input_size"):
        for child in module.children():
            _accept_size(child, size)
    elif not getattr(module, "dynamic_img_size", False):
        module.set_input_size(img_size=size)
