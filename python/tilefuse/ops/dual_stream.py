from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.backends.cuda import limits
from tilefuse.ops import checks
from tilefuse.ops.library import Kernel
from tilefuse.utils import private_apis
from tilefuse.utils.dtypes import matmul_operands, promoted


def dual_stream(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], coefficients: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """A ChainzRule network's activations, and the squared Frobenius norm of each layer's input Jacobian.

    For layer l with weight W, bias b and cubics p, starting from `h = x` and `J = I`:

        z = W h + b
        h = p(z)
        J = diag(p'(z)) W J
        norms[:, l] = sum(J ** 2)

    The DREG penalty is `strength * norms.sum(1).mean()`. All tensors get gradients. No Jacobian is saved
    for the backward pass, so memory does not grow as B * H * D.

    The `cuda` back end takes up to 8 layers, with D and all widths up to 128, if a sample's Jacobians fit
    in shared memory. Larger networks and batches go to Triton.

    Paper: Martnishn, 2026, "ChainzRule: Sample-Efficient, Robust Deep Learning Across Tabular, NLP, and
    Vision Tasks".

    Args:
        x: (B, D).
        weights: for each of L layers, (H, inputs) as in nn.Linear, in the dtype of `x`. The widths H may
            differ.
        biases: for each layer, (H,) in the dtype of `x`, or None.
        coefficients: for each layer, (H, 4) as in `poly`, in the dtype of `x` unless autocast is on.

    Returns:
        `hidden` (B, H), the last layer's activations, and `norms` (B, L) in float32 (float64 for float64
        inputs).

    Example:
        >>> import torch, tilefuse
        >>> weight, square = torch.tensor([[1.0, 2.0]]), torch.tensor([[0.0, 0.0, 1.0, 0.0]])
        >>> hidden, norms = tilefuse.dual_stream(torch.ones(1, 2), [weight], [None], [square])
        >>> hidden.item(), norms.item()  # (x0 + 2 * x1) ** 2 has the gradient (6, 12)
        (9.0, 180.0)
    """
    if not _needs_no_preparation(x, weights, biases, coefficients):
        _check_layers(x, weights, biases, coefficients)
        x, weights, biases = _linear_operands(x, weights, biases)

    no_cuda = limits.unsupported_reason(x, weights) if x.is_cuda else None
    backend = backends.choose("dual_stream", x, *weights, *coefficients, no_cuda=no_cuda)
    if backend == "reference":
        return reference.dual_stream(x, weights, biases, coefficients)
    return _forward(x, list(weights), list(biases), list(coefficients), backend)


def _needs_no_preparation(
    x: Tensor, weights: Sequence[Any], biases: Sequence[Any], coefficients: Sequence[Any]
) -> bool:
    """Whether the arguments are valid and need no cast or zero bias. The full checks are slower."""
    plain = checks.PLAIN_TYPES
    if type(x) not in plain or x.ndim != 2 or not 0 < len(weights) == len(biases) == len(coefficients):
        return False
    inputs, dtype, device = x.shape[1], x.dtype, x.device
    for layer, weight in enumerate(weights):
        bias, cubic = biases[layer], coefficients[layer]
        for tensor in (weight, bias, cubic):
            if type(tensor) not in plain or tensor.dtype != dtype or tensor.device != device:
                return False
        shape = weight.shape
        if len(shape) != 2 or shape[1] != inputs or bias.shape != (shape[0],) or cubic.shape != (shape[0], 4):
            return False
        inputs = shape[0]
    return dtype in backends.KERNEL_DTYPES and not private_apis.autocast_may_be_enabled()


def _linear_operands(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> tuple[Any, ...]:
    """`x`, the weights and the biases in one dtype, with zeros for a bias of None."""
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
            "weights, biases and coefficients must each have one entry per layer, for one layer or more; "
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


def _split_parameters(parameters: Sequence[Tensor]) -> tuple[Sequence[Tensor], ...]:
    """Splits autograd's flat sequence into the weights, the biases and the coefficients."""
    layers = len(parameters) // 3
    return parameters[:layers], parameters[layers : 2 * layers], parameters[2 * layers :]


class _DualStream(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, x: Tensor, *parameters: Tensor) -> Any:
        hidden, norms = _forward.run(x, *_split_parameters(parameters), backend)
        ctx.save_for_backward(x, *parameters)
        ctx.backend = backend
        return hidden, norms

    @staticmethod
    def backward(ctx: Any, grad_hidden: Tensor, grad_norms: Tensor) -> Any:
        x, *parameters = ctx.saved_tensors
        needs_x = ctx.needs_input_grad[1]
        grads = _backward(grad_hidden, grad_norms, x, *_split_parameters(parameters), needs_x, ctx.backend)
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
