from collections.abc import Iterable

import torch
from torch import Tensor

from tilefuse.reference.precision import widen


@torch.no_grad()
def ema_update_(averages: Iterable[Tensor], parameters: Iterable[Tensor], momentum: float) -> None:
    """One tensor at a time. See `tilefuse.ema_update_`."""
    for average, parameter in zip(averages, parameters, strict=True):
        if average.is_floating_point():
            wide = widen(average)
            weight = wide.new_ones(()) * (1 - momentum)  # a tensor, or each new momentum would recompile
            average.copy_(wide.lerp(parameter.to(wide.dtype), weight))
        else:
            average.copy_(parameter)
