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
        if (address := average.data_ptr()) not in seen and _laid_out_alike(average, parameter):
            seen.add(address)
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
    if average.is_contiguous() and parameter.is_contiguous():
        return True
    return all(x.is_contiguous(memory_format=torch.channels_last) for x in (average, parameter))
