from collections.abc import Sequence

import torch
from torch import Tensor

from tilefuse import _C
from tilefuse.native.runtime import flat


def update(averages: Sequence[Tensor], parameters: Sequence[Tensor], weight: Tensor) -> None:
    own, theirs, others = [], [], []
    seen = set()
    for average, parameter in zip(averages, parameters, strict=True):
        # A tied weight is updated once for each time that it is listed, and not by two threads at once.
        if _laid_out_alike(average, parameter) and average.data_ptr() not in seen:
            seen.add(average.data_ptr())
            own.append(flat(average))
            theirs.append(flat(parameter))
        else:
            others.append((average, parameter))
    _C.ema_update(own, theirs, weight.item())
    torch.autograd.graph.increment_version(averages)
    for average, parameter in others:
        copies = [x.clone(memory_format=torch.contiguous_format) for x in (average, parameter)]
        _C.ema_update(*([flat(x)] for x in copies), weight.item())
        average.copy_(copies[0])


def _laid_out_alike(average: Tensor, parameter: Tensor) -> bool:
    """Whether both fill their memory in the same order."""
    return any(
        average.is_contiguous(memory_format=layout) and parameter.is_contiguous(memory_format=layout)
        for layout in (torch.contiguous_format, torch.channels_last)
    )
