from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from tilefuse import _C
from tilefuse.backends.native.runtime import empty, gradient
from tilefuse.utils.dtypes import cast


def forward(
    reference: Tensor, target: Tensor, values: Tensor, temperature: Tensor, keep: bool = False
) -> tuple[Tensor, ...]:
    (batch, references, channels), targets = values.shape, target.shape[1]
    outputs = empty((batch, targets, channels)), empty((2 + keep * references, batch, targets))
    _C.affinity_readout_forward(reference, target, values, temperature.item(), *outputs)
    return outputs


forward_keeping = partial(forward, keep=True)


def backward(
    grad: Tensor,
    reference: Tensor,
    target: Tensor,
    values: Tensor,
    temperature: Tensor,
    readout: Tensor,
    statistics: Tensor,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    grad_reference = gradient(reference, needs[0])
    grad_target = gradient(target, needs[1] or needs[3], torch.float32 if needs[3] else None)
    grad_values = gradient(values, needs[2], torch.float32)
    sums = grad_reference, grad_target, grad_values
    inputs = reference, target, values, temperature.item()
    _C.affinity_readout_backward(grad, *inputs, readout, statistics, *sums)
    grad_temperature = None
    if needs[3] and grad_target is not None:  # the temperature enters only as target / temperature
        grad_temperature = (grad_target * target).sum(dtype=torch.float64).div(-temperature).float()
    pairs = zip(sums, needs, strict=False)
    grads = [cast(x, values.dtype) if needed and x is not None else None for x, needed in pairs]
    return *grads, grad_temperature
