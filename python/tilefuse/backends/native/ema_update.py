from collections.abc import Sequence

import torch
from torch import Tensor

from tilefuse import _C
from tilefuse.backends.native import runtime


def update(averages: Sequence[Tensor], parameters: Sequence[Tensor], weight: Tensor) -> None:
    share = weight.item()
    if update_alike(list(averages), list(parameters), share):
        return
    # One by one, so that a tied weight is updated once for each time that it is listed.
    for average, parameter in zip(averages, parameters, strict=True):
        if not update_alike([average], [parameter], share):
            own, theirs = (runtime.empty(x.shape, x.dtype).copy_(x) for x in (average, parameter))
            update_alike([own], [theirs], share)
            average.copy_(own)


def update_alike(
    averages: list[Tensor], parameters: list[Tensor], weight: float, halves: bool = True
) -> bool:
    """Takes unchecked lists. Returns False, and changes nothing, unless one kernel can update them all."""
    if not _C.ema_update(averages, parameters, weight, halves):
        return False
    torch.autograd.graph.increment_version(averages)
    return True
