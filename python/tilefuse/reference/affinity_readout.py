from torch import Tensor

from tilefuse.reference.precision import widen


def affinity_readout(
    reference: Tensor, target: Tensor, values: Tensor, *, temperature: float | Tensor = 1.0
) -> Tensor:
    """The readout from the whole affinity matrix. See `tilefuse.affinity_readout`."""
    affinity = (widen(target @ reference.mT) / temperature).softmax(dim=-1)  # (B, T, R)
    return affinity.to(values.dtype) @ values
