from collections.abc import Sequence

import torch
from torch import Tensor

from tilefuse import _C
from tilefuse.backends.native.runtime import empty, gradient
from tilefuse.utils.dtypes import promoted

Layers = Sequence[Tensor]


def forward(x: Tensor, weights: Layers, biases: Layers, coefficients: Layers) -> tuple[Tensor, Tensor]:
    batch = x.shape[0]
    hidden = empty((batch, weights[-1].shape[0]), promoted(x, coefficients[-1]))
    norms = empty((batch, len(weights)))
    _C.dual_stream_forward(x, [*weights, *biases, *coefficients], hidden, norms)
    return hidden, norms


def backward(
    grad_hidden: Tensor,
    grad_norms: Tensor,
    x: Tensor,
    weights: Layers,
    biases: Layers,
    coefficients: Layers,
    needs_x: bool,
) -> list[Tensor]:
    parameters = [*weights, *biases, *coefficients]
    grad_x = gradient(x, needs_x)
    grads = [torch.empty_like(each, memory_format=torch.contiguous_format) for each in parameters]
    _C.dual_stream_backward(grad_hidden, grad_norms, x, parameters, grad_x, grads)
    return grads if grad_x is None else [grad_x, *grads]
