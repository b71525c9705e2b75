import torch
from torch import Tensor

from tilefuse import _C
from tilefuse.native.runtime import array, empty


def render(
    pixels: Tensor, draws: list[Tensor], size: int, bicubic: bool, mean: list[float], std: list[float]
) -> Tensor:
    views = empty((len(draws[0]), size, size, 3))
    if pixels.dtype == torch.uint8:
        pixels = pixels.view(torch.bool)  # the kernels' name for bytes
    _C.render_views(array(pixels), *map(array, draws), bicubic, mean, std, array(views))
    return views
