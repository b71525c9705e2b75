from collections.abc import Sequence

import torch
from torch import Tensor

from tilefuse import _C
from tilefuse.backends.native import runtime


def update(averages: Sequence[Tensor], parameters: Sequence[Tensor], weight: Tensor) -> None:
    lerp_weight = weight.item()
    if try_update(list(averages), list(parameters), lerp_weight):
        return
    # One by one, so that a tied weight is updated once for each time that it is listed.
    for average, parameter in zip(averages, parameters, strict=True):
        if not try_update([average], [parameter], lerp_weight):
            dense_average, dense_parameter = (
                runtime.empty(x.shape, x.dtype).copy_(x) for x in (average, parameter)
            )
            try_update([dense_average], [dense_parameter], lerp_weight)
            average.copy_(dense_average)


def try_update(
    averages: list[Tensor], parameters: list[Tensor], weight: float, allow_half: bool = True
) -> bool:
    """Updates all pairs in one kernel if it can. Otherwise it changes nothing and returns False.

    The lists need not have been checked. `allow_half` permits bfloat16 and float16 averages.
    """
    if not _C.ema_update(averages, parameters, weight, allow_half):
        return False
    torch.autograd.graph.increment_version(averages)
    return True
