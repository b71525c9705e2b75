from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.backends.cuda import limits
from tilefuse.ops import checks
from tilefuse.ops.library import Kernel
from tilefuse.utils.dtypes import matmul_operands, promoted


def dual_stream(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], coefficients: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """A ChainzRule network's values, and the squared norm of each layer's Jacobian by `x`, in one pass.

    Layer l computes `h = poly(F.linear(h, weights[l], biases[l]), coefficients[l])`. No Jacobian is stored.
    The DREG penalty is `strength * norms.sum(1).mean()`.

    Args:
        x: (B, D).
        weights, biases, coefficients: an entry a layer: (H, inputs) as nn.Linear's, (H,) or None, and (H, 4).
            The widths H may differ.

    Returns:
        The last layer's values (B, H), and the norms (B, L) in float32 (float64 for float64 inputs).
    """
    if not _is_ready(x, weights, biases, coefficients):
        _check_layers(x, weights, biases, coefficients)
        x, weights, biases = _linear_operands(x, weights, biases)

    no_cuda = limits.obstacle(x, weights) if x.is_cuda else None
    backend = backends.choose("dual_stream", x, *weights, *coefficients, no_cuda=no_cuda)
    if backend == "reference":
        return reference.dual_stream(x, weights, biases, coefficients)
    return _forward(x, list(weights), list(biases), list(coefficients), backend)


def _is_ready(x: Tensor, weights: Sequence[Any], biases: Sequence[Any], coefficients: Sequence[Any]) -> bool:
    """Whether the arguments are valid and need no cast or zero bias. The full checks are slower."""
    if not isinstance(x, Tensor) or x.ndim != 2 or not 0 < len(weights) == len(biases) == len(coefficients):
        return False
    inputs, dtype, device = x.shape[1], x.dtype, x.device
    for layer, weight in enumerate(weights):
        bias, cubic = biases[layer], coefficients[layer]
        for tensor in (weight, bias, cubic):
            if not isinstance(tensor, Tensor) or tensor.dtype != dtype or tensor.device != device:
                return False
        shape = weight.shape
        if len(shape) != 2 or shape[1] != inputs or bias.shape != (shape[0],) or cubic.shape != (shape[0], 4):
            return False
        inputs = shape[0]
    return dtype in backends.KERNEL_DTYPES and not torch._C._is_any_autocast_enabled()


def _linear_operands(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> tuple[Any, ...]:
    operands = {"x": x}
    for layer, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        operands[f"weights[{layer}]"] = weight
        operands[f"biases[{layer}]"] = weight.new_zeros(weight.shape[0]) if bias is None else bias
    x, *linear = matmul_operands(**operands)
    return x, linear[0::2], linear[1::2]


def _check_layers(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], coefficients: Sequence[Tensor]
) -> None:
    if not 0 < len(weights) == len(biases) == len(coefficients):
        raise ValueError(
            "weights, biases and coefficients must each have one entry a layer, for one layer or more; "
            f"got {len(weights)}, {len(biases)} and {len(coefficients)}"
        )
    arguments = checks.Arguments()
    arguments.floats("x", x, "B", "D")
    inputs = "D"
    for layer, (weight, bias, cubic) in enumerate(zip(weights, biases, coefficients, strict=True)):
        width = f"H{layer}"
        arguments.floats(f"weights[{layer}]", weight, width, inputs)
        arguments.optional_floats(f"biases[{layer}]", bias, width)
        arguments.floats(f"coefficients[{layer}]", cubic, width, 4)
        inputs = width
    if not torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"):
        for layer, cubic in enumerate(coefficients):
            if cubic.dtype != x.dtype:
                raise TypeError(f"coefficients[{layer}] is {cubic.dtype}, but x is {x.dtype}")


def _by_kind(parameters: Sequence[Tensor]) -> tuple[Sequence[Tensor], ...]:
    """Splits autograd's flat sequence into the weights, the biases and the coefficients."""
    layers = len(parameters) // 3
    return parameters[:layers], parameters[layers : 2 * layers], parameters[2 * layers :]


class _DualStream(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, x: Tensor, *parameters: Tensor) -> Any:
        ctx.save_for_backward(x, *parameters)
        ctx.backend = backend
        return _forward.run(x, *_by_kind(parameters), backend)

    @staticmethod
    def backward(ctx: Any, grad_hidden: Tensor, grad_norms: Tensor) -> Any:
        x, *parameters = ctx.saved_tensors
        needs_x = ctx.needs_input_grad[1]
        grads = _backward(grad_hidden, grad_norms, x, *_by_kind(parameters), needs_x, ctx.backend)
        return (None, *grads) if needs_x else (None, None, *grads)


def _fake(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], coefficients: list[Tensor], backend: str
) -> Any:
    hidden = x.new_empty(x.shape[0], weights[-1].shape[0], dtype=promoted(x, coefficients[-1]))
    return hidden, x.new_empty(x.shape[0], len(weights), dtype=torch.float32)


def _fake_backward(grad_hidden: Tensor, grad_norms: Tensor, x: Tensor, *arguments: Any) -> list[Tensor]:
    weights, biases, coefficients, needs_x, _backend = arguments
    # The gradients of x if it is needed, then of all the weights, the biases and the coefficients.
    return [source.new_empty(source.shape) for source in [x] * needs_x + [*weights, *biases, *coefficients]]


_forward = Kernel(
    "dual_stream(Tensor x, Tensor[] weights, Tensor[] biases, Tensor[] coefficients, str backend)"
    " -> (Tensor, Tensor)",
    "dual_stream.forward",
    _fake,
    lambda x, weights, biases, coefficients, backend: _DualStream.apply(
        backend, x, *weights, *biases, *coefficients
    ),
)
_backward = Kernel(
    "dual_stream_backward(Tensor grad_hidden, Tensor grad_norms, Tensor x, Tensor[] weights, Tensor[] biases,"
    " Tensor[] coefficients, bool needs_x, str backend) -> Tensor[]",
    "dual_stream.backward",
    _fake_backward,
)
