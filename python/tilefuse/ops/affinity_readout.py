from typing import Any

import torch
from torch import Tensor

from tilefuse import backends
from tilefuse import reference as references
from tilefuse.dtypes import matmul_operands
from tilefuse.ops import checks
from tilefuse.ops.library import Kernel, empty_gradients


def affinity_readout(
    reference: Tensor, target: Tensor, values: Tensor, *, temperature: float | Tensor = 1.0
) -> Tensor:
    """`(target @ reference.mT / temperature).softmax(-1) @ values`, without the T×R matrix.

    Args:
        reference: (B, R, D), the features of the positions to copy from.
        target: (B, T, D), the features of the positions to copy to. Nothing is normalised.
        values: (B, R, C), what is copied: colours or labels.
        temperature: a positive number, or a tensor of one element, which gets a gradient.

    Returns:
        (B, T, C), in the inputs' dtype.
    """
    arguments = checks.Arguments()
    arguments.floats("reference", reference, "B", "R", "D")
    arguments.floats("target", target, "B", "T", "D")
    arguments.floats("values", values, "B", "R", "C")
    temperature = checks.temperature(temperature, reference)
    reference, target, values = matmul_operands(reference=reference, target=target, values=values)

    backend = backends.choose("affinity_readout", reference, target, values)
    if backend == "reference":
        return references.affinity_readout(reference, target, values, temperature=temperature)
    return _forward(reference, target, values, temperature, backend)[0].to(values.dtype)


class _AffinityReadout(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, reference: Tensor, target: Tensor, values: Tensor, temperature: Tensor, backend: str
    ) -> Any:
        readout, statistics = _forward.run(reference, target, values, temperature, backend)
        ctx.save_for_backward(reference, target, values, temperature, readout, statistics)
        ctx.mark_non_differentiable(statistics)
        ctx.backend = backend
        return readout, statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Any:
        return *_backward(grad, *ctx.saved_tensors, ctx.needs_input_grad[:4], ctx.backend), None


def _fake(reference: Tensor, target: Tensor, values: Tensor, temperature: Tensor, backend: str) -> Any:
    batch, targets, _ = target.shape
    # The readout stays float32 because the backward pass subtracts it from numbers close to it.
    # statistics: each target's greatest score, and its sum of exponentials.
    return temperature.new_empty(batch, targets, values.shape[2]), temperature.new_empty(2, batch, targets)


_forward = Kernel(
    "affinity_readout(Tensor reference, Tensor target, Tensor values, Tensor temperature, str backend)"
    " -> (Tensor, Tensor)",
    "affinity_readout.forward",
    _fake,
    _AffinityReadout.apply,
)
_backward = Kernel(
    "affinity_readout_backward(Tensor grad, Tensor reference, Tensor target, Tensor values,"
    " Tensor temperature, Tensor readout, Tensor statistics, bool[] needs, str backend)"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    "affinity_readout.backward",
    lambda grad, *arguments: empty_gradients(arguments[:4], needs=arguments[-2]),
)
