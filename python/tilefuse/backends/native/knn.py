import torch
from torch import Tensor

from tilefuse import _C
from tilefuse.backends.native.runtime import empty

_NORM_EPS = 1e-12  # F.normalize's


def search(queries: Tensor, bank: Tensor, k: int, own_start: int) -> tuple[Tensor, ...]:
    outputs = empty((queries.shape[0], k)), empty((queries.shape[0], k), torch.int64)
    _C.knn(queries, bank, own_start, _NORM_EPS, *outputs)
    return outputs
