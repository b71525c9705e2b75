import math

from torch import Tensor


def info_nce_bound(loss: Tensor, candidates: int) -> Tensor:
    """See `tilefuse.info_nce_bound`."""
    return math.log(candidates) - loss
