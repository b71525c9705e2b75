"""Launches the dual stream of a narrow network: csrc/cuda/dual_stream.cuh."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilefuse import _cuda
from tilefuse.utils import private_apis

# In the backward pass each block writes partial sums of the parameters' gradients, and a last kernel
# adds them. The number of blocks depends only on the shapes, so every call adds in the same order.
MAX_BLOCKS = 256  # an H100 runs them all at once
MAX_PARTIAL_SUMS = 2**23  # 32 MiB


def forward(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], coefficients: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    batch, dtype = x.shape[0], torch.promote_types(x.dtype, coefficients[-1].dtype)
    hidden = x.new_empty((batch, weights[-1].shape[0]), dtype=dtype)
    norms = x.new_empty((batch, len(weights)), dtype=torch.float32)
    network = x, weights, biases, coefficients
    with torch.cuda.device_of(x):
        _cuda.dual_stream_forward(*network, hidden, norms, _current_stream(x))
    return hidden, norms


def backward(
    grad_hidden: Tensor,
    grad_norms: Tensor,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    coefficients: Sequence[Tensor],
    needs_x: bool,
) -> list[Tensor]:
    grad_x = x.new_empty(x.shape) if needs_x else None
    gradients = [tensor.new_empty(tensor.shape) for tensor in (*weights, *biases, *coefficients)]
    parameters = sum(gradient.numel() for gradient in gradients)
    blocks = min(x.shape[0], MAX_BLOCKS, MAX_PARTIAL_SUMS // parameters)
    partials = x.new_empty((blocks, parameters), dtype=torch.float32)
    network = x, weights, biases, coefficients
    outputs = grad_x, gradients, partials
    with torch.cuda.device_of(x):
        _cuda.dual_stream_backward(grad_hidden, grad_norms, *network, *outputs, _current_stream(x))
    return gradients if grad_x is None else [grad_x, *gradients]


def _current_stream(x: Tensor) -> int:
    return private_apis.current_raw_stream(x.get_device())
