"""csrc/cuda/module.cpp. Each function queues its kernels on `stream`, which belongs to the current device."""

from collections.abc import Sequence
from typing import TypeAlias

_Array: TypeAlias = tuple[int, int, Sequence[int], Sequence[int]] | None  # address, dtype, sizes, strides

def dual_stream_forward(
    x: _Array,
    weights: Sequence[_Array],
    biases: Sequence[_Array],
    coefficients: Sequence[_Array],
    hidden: _Array,
    norms: _Array,
    stream: int,
    /,
) -> None: ...
def dual_stream_backward(
    grad_hidden: _Array,
    grad_norms: _Array,
    x: _Array,
    weights: Sequence[_Array],
    biases: Sequence[_Array],
    coefficients: Sequence[_Array],
    grad_x: _Array,
    gradients: Sequence[_Array],
    partials: _Array,
    stream: int,
    /,
) -> None: ...
