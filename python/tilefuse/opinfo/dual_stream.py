"""`dual_stream`: ChainzRule's activations and DREG norms. The benchmark's input gets no gradient."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilefuse
from tilefuse.opinfo.core import (
    H100_BFLOAT16,
    H100_FLOAT32,
    Call,
    Case,
    CompileCase,
    OpInfo,
    RandomInputs,
    Suite,
    Target,
    empty,
    formula_peers,
    size_one_case,
    variant_peers,
)
from tilefuse.opinfo.shared.flops import num_blocks, padded


def dual_stream_call(batch: int = 5, widths: Sequence[int] = (7, 19, 11), **options: Any) -> Call:
    """A random call of `tilefuse.dual_stream`, with `x` (B, D) and each layer's parameters.

    The cubics are close to the identity, so that the norms fit in float16.

    Args:
        batch: B.
        widths: D, then the width of each layer.
        **options: replace or add arguments of the op.

    Example:
        >>> from tilefuse.check import dual_stream_call
        >>> hidden, norms = dual_stream_call(batch=4, widths=(7, 16, 8))()
        >>> hidden.shape, norms.shape
        (torch.Size([4, 8]), torch.Size([4, 2]))
    """
    layers = list(pairwise(widths))
    identity, spread = torch.tensor([0.0, 1.0, 0.0, 0.0]), torch.tensor([0.2, 0.2, 0.1, 0.03])
    return Call(
        "dual_stream",
        x=torch.randn(batch, widths[0]),
        weights=[0.7 * torch.randn(width, inputs) / math.sqrt(inputs) for inputs, width in layers],
        biases=[0.2 * torch.randn(width) for _, width in layers],
        coefficients=[identity + spread * torch.randn(width, 4) for _, width in layers],
    ).replace(**options)


# Benchmark

Layers = list[Tensor]


def full_jacobian(x: Tensor, weights: Layers, biases: Layers, coefficients: Layers) -> tuple[Tensor, Tensor]:
    hidden, slopes = _activations(x, weights, biases, coefficients)
    jacobian = slopes[0][:, None] * weights[0].T.contiguous()  # transposed, (B, D, H): one product a layer
    norms = [jacobian.square().sum((1, 2), dtype=torch.float32)]
    for weight, slope in zip(weights[1:], slopes[1:], strict=True):
        jacobian = slope[:, None] * F.linear(jacobian, weight)
        norms.append(jacobian.square().sum((1, 2), dtype=torch.float32))
    return hidden, torch.stack(norms, dim=1)


def qr_form(x: Tensor, weights: Layers, biases: Layers, coefficients: Layers) -> tuple[Tensor, Tensor]:
    """The kernel's algorithm in PyTorch. With W₁ᵀ = QR, the norms depend only on R: H₁ rows, not D."""
    hidden, slopes = _activations(x, weights, biases, coefficients)
    start = weights[0].T
    if len(start) > len(weights[0]):
        # R is the Cholesky factor of W₁W₁ᵀ. That is faster than linalg.qr, and needs no GPU sync.
        start = torch.linalg.cholesky_ex(start.T.float() @ start.float(), upper=True).L.to(start.dtype)
    norms = [(slopes[0].square() @ weights[0].square().sum(1)).float()]
    jacobian = start.contiguous()  # of a layer's z, transposed: (B, min(D, H₁), H) after the first layer
    for weight, (before, slope) in zip(weights[1:], pairwise(slopes), strict=True):
        jacobian = F.linear(before[:, None] * jacobian, weight)
        norms.append(((jacobian * jacobian).sum(1) * slope.square()).sum(1, dtype=torch.float32))
    return hidden, torch.stack(norms, dim=1)


def _activations(x: Tensor, weights: Layers, biases: Layers, coefficients: Layers) -> tuple[Tensor, Layers]:
    """The last layer's activations, and every layer's p'(z)."""
    slopes = []
    for weight, bias, cubic in zip(weights, biases, coefficients, strict=True):
        z = F.linear(x, weight, bias)
        c0, c1, c2, c3 = cubic.T.contiguous()
        x = c0.addcmul(z, c1.addcmul(z, c2.addcmul(z, c3)))
        slopes.append(c1.addcmul(z, c2.addcmul(z, c3, value=1.5), value=2))
    return x, slopes


def flops_per_sample(widths: tuple[int, ...]) -> int:
    inputs, first = widths[:2]
    flops = 6 * first * inputs
    for layer, (fan_in, fan_out) in enumerate(pairwise(widths[1:])):
        # With a wide input the Jacobian starts triangular, which saves work in the second layer.
        per_column = 5 if layer == 0 and inputs > first else 8
        flops += (per_column * min(inputs, first) + 8) * fan_in * fan_out
    return flops


def case(suite: Suite, batch: int, widths: tuple[int, ...], target: Target | None = None) -> Case:
    def arguments(inputs: RandomInputs) -> tuple[Any, ...]:
        weights = [
            inputs.normal(out, fan_in, scale=fan_in**-0.5, grad=True) for fan_in, out in pairwise(widths)
        ]
        biases = [inputs.normal(width, scale=0.1, grad=True) for width in widths[1:]]
        cubics = [inputs.normal(width, 4, scale=0.03) for width in widths[1:]]
        for cubic in cubics:
            cubic[:, 1] += 1  # near the identity, so that deep layers neither vanish nor overflow
        return inputs.normal(batch, widths[0]), weights, biases, [cubic.requires_grad_() for cubic in cubics]

    return Case(
        "dual_stream",
        f"B={batch} {'→'.join(map(str, widths))}",
        suite,
        arguments,
        tilefuse.dual_stream,
        [*formula_peers(full_jacobian), *variant_peers("QR form", qr_form)],
        flops=batch * flops_per_sample(widths),
        target=target,
    )


# Triton kernels


def launch(dtype: torch.dtype, batch: int = 1024, widths: Sequence[int] = (768, 128, 128)) -> None:
    from tilefuse.kernels import dual_stream

    weights = [empty(fan_out, fan_in, dtype=dtype) for fan_in, fan_out in pairwise(widths)]
    biases = [empty(width, dtype=dtype) for width in widths[1:]]
    coefficients = [empty(width, 4, dtype=dtype) for width in widths[1:]]
    inputs = empty(batch, widths[0], dtype=dtype), weights, biases, coefficients
    hidden, norms = dual_stream.forward(*inputs)
    dual_stream.backward(hidden, norms, *inputs, needs_x=True)


def launch_single_neurons(dtype: torch.dtype) -> None:
    launch(dtype, batch=1, widths=(1, 1))
    launch(dtype, batch=1, widths=(1, 1, 1))
    launch(dtype, batch=1, widths=(2, 1, 1, 1, 1))


launch_deep = partial(launch, batch=4096, widths=(784, 128, 128, 128, 128))
launch_narrow = partial(launch, batch=64, widths=(8, 64, 64))
launch_wide = partial(launch, batch=256, widths=(2048, 512, 512, 512))
JACOBIAN_KERNELS = "_tangent_kernel", "_adjoint_kernel", "_norm_kernel", "_norm_backward_kernel"
ACTIVATION_KERNELS = "_layer_kernel", "_layer_backward_kernel", "_parameters_kernel"


def _layer_flops(
    grid: tuple[int, ...], inputs: Any, BLOCK_M: int, BLOCK_N: int, BLOCK_K: int, **_: Any
) -> int:
    return 2 * math.prod(grid) * BLOCK_M * BLOCK_N * padded(inputs.columns, BLOCK_K)


def _layer_backward_flops(
    grid: tuple[int, ...], BLOCK_M: int, BLOCK_N: int, BLOCK_K: int, **rest: Any
) -> int:
    inner = 0 if rest["transposed_above"] is None else padded(rest["grad"].columns, BLOCK_K)
    return 2 * math.prod(grid) * BLOCK_M * BLOCK_N * inner


def _parameters_flops(grid: tuple[int, ...], BLOCK_M: int, BLOCK_N: int, BLOCK_K: int, **rest: Any) -> int:
    inner = padded(rest["transposed_grad_z"].columns, BLOCK_K)
    if rest["factored_weight"] is not None and rest["through_norms"] is not None:
        inner += padded(rest["factored_weight"].rows, 16)
    return 2 * math.prod(grid) * BLOCK_M * BLOCK_N * inner


def _tangent_flops(
    grid: tuple[int, ...], source: Any, weights: Any, BLOCK_M: int, BLOCK_N: int, BLOCK_K: int, **_: Any
) -> int:
    inner = padded(source.rows, BLOCK_K) + (len(weights) - 1) * BLOCK_M
    return 2 * grid[0] * BLOCK_M * BLOCK_N * inner


def _layer_widths(bounds: Sequence[int]) -> list[int]:
    return [end - begin for begin, end in pairwise(bounds)]


def _gram_inner(gram: Any, BLOCK_K: int) -> int:
    """The inner size of a product with the Gram matrix, summed over the terms that it is split into."""
    return 0 if gram is None else len(gram.data) * padded(gram.rows, BLOCK_K)


def _norm_flops(
    grid: tuple[int, ...], bounds: Any, gram: Any, BLOCK_M: int, BLOCK_N: int, BLOCK_K: int, **_: Any
) -> int:
    if gram is None:
        return 0
    neurons = sum(padded(width, BLOCK_M) for width in _layer_widths(bounds)[1:])
    return 2 * grid[0] * neurons * padded(gram.rows, BLOCK_N) * _gram_inner(gram, BLOCK_K)


def _norm_backward_flops(
    bounds: Any, gram: Any, BLOCK_M: int, BLOCK_N: int, BLOCK_K: int, BLOCK_IN: int, **rest: Any
) -> int:
    widths, gram_inner = _layer_widths(bounds)[gram is not None :], _gram_inner(gram, BLOCK_K)
    per_column = padded(widths[0], BLOCK_M) * gram_inner
    if gram is not None:
        per_column += padded(gram.rows, BLOCK_M) * padded(widths[0], BLOCK_K)
    for fan_in, width in pairwise(widths):  # each tile of inputs multiplies by the Gram matrix again
        per_column += padded(width, BLOCK_M) * num_blocks(fan_in, BLOCK_IN) * (gram_inner + BLOCK_IN)
    return 2 * rest["samples"] * padded(rest["first_weight"].columns, BLOCK_N) * per_column


INFO = OpInfo(
    name="dual_stream",
    samples={
        "dual_stream": dual_stream_call,
        "dual_stream-narrowing": partial(dual_stream_call, widths=(13, 6, 9, 5)),
    },
    has_cuda_kernel=True,
    interpreter_sizes={
        "dual_stream": {"batch": 2, "widths": (3, 7, 5)},
        "dual_stream-narrowing": {"batch": 2, "widths": (7, 3, 5)},
    },
    benchmarks=[
        case("quick", 64, (256, 64, 64)),
        case("cpu", 64, (8, 64, 64)),
        case("cpu", 128, (768, 128, 128)),
        case("cpu", 128, (784, 128, 128, 128, 128)),
        case("cuda", 64, (8, 64, 64)),
        case("cuda", 1024, (768, 128, 128)),
        case("cuda", 4096, (784, 128, 128, 128, 128)),
        case("cuda", 4096, (784, 128, 128, 128, 128)).in_float32(),
    ],
    sweep={
        "dual_stream": lambda batch, width: case("cpu", batch, (8, width, 16)),
        "dual_stream, wide input": lambda batch, width: case("cpu", batch, (width, 24, 24)),
    },
    growth=lambda n: case("cpu", 128 * n, (768, 128, 128)),
    compile_cases=[
        CompileCase("benchmark", launch, *H100_BFLOAT16),
        CompileCase("deep", launch_deep, kernels=JACOBIAN_KERNELS + ACTIVATION_KERNELS),
        CompileCase("tf32", launch_deep, *H100_FLOAT32, tf32=True, kernels=JACOBIAN_KERNELS),
        CompileCase("narrow", launch_narrow, *H100_BFLOAT16, kernels=JACOBIAN_KERNELS),
        CompileCase("wide", launch_wide, *H100_BFLOAT16, kernels=JACOBIAN_KERNELS),
        size_one_case(launch_single_neurons),
    ],
    kernel_flops={
        "dual_values._layer_kernel": _layer_flops,
        "dual_values._layer_backward_kernel": _layer_backward_flops,
        "dual_values._parameters_kernel": _parameters_flops,
        "dual_tangents._tangent_kernel": _tangent_flops,
        "dual_tangents._adjoint_kernel": _tangent_flops,
        "dual_norms._norm_kernel": _norm_flops,
        "dual_norms._norm_backward_kernel": _norm_backward_flops,
    },
)
