from torch import Tensor

from tilefuse import _C
from tilefuse.backends.native.runtime import empty


def forward(
    reference: Tensor, target: Tensor, labels: Tensor, temperature: Tensor, top_k: int, radius: int
) -> Tensor:
    mixed = empty(labels.shape[1:], labels.dtype)
    inputs = reference, target, labels
    _C.propagate_labels(*inputs, temperature.item(), top_k, radius, mixed)
    return mixed
