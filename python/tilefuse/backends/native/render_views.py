import torch
from torch import Tensor

from tilefuse import _C
from tilefuse.backends.native.runtime import empty
from tilefuse.utils.dtypes import cast


def render(
    pixels: Tensor,
    draws: list[Tensor],
    size: int,
    bicubic: bool,
    mean: list[float],
    std: list[float],
    dtype: torch.dtype,
    jitters: bool,
    blurs: bool,
) -> Tensor:
    """The kernel skips the steps that a view does not apply, so it ignores `jitters` and `blurs`."""
    views = empty((len(draws[0]), size, size, 3))
    _C.render_views(pixels, *draws, bicubic, mean, std, views)
    return cast(views, dtype)
