"""The CUDA extension, csrc/cuda/module.cpp. Each function launches on `stream` of the current device."""

from collections.abc import Sequence

from torch import Tensor

def dual_stream_forward(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    coefficients: Sequence[Tensor],
    hidden: Tensor,
    norms: Tensor,
    stream: int,
    /,
) -> None: ...
def dual_stream_backward(
    grad_hidden: Tensor,
    grad_norms: Tensor,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    coefficients: Sequence[Tensor],
    grad_x: Tensor | None,
    gradients: Sequence[Tensor],
    partials: Tensor,
    stream: int,
    /,
) -> None: ...
