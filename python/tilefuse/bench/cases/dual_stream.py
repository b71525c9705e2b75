"""A ChainzRule network's values and DREG norms. Every parameter gets a gradient, and the input gets none."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilefuse
from tilefuse.bench.case import Case, Draw, Suite, Target
from tilefuse.bench.peers import plain_and_compiled, pytorch

Layers = list[Tensor]


def full_jacobian(x: Tensor, weights: Layers, biases: Layers, coefficients: Layers) -> tuple[Tensor, Tensor]:
    hidden, slopes = _values(x, weights, biases, coefficients)
    jacobian = slopes[0][:, None] * weights[0].T.contiguous()  # transposed, (B, D, H): one product a layer
    norms = [jacobian.square().sum((1, 2), dtype=torch.float32)]
    for weight, slope in zip(weights[1:], slopes[1:], strict=True):
        jacobian = slope[:, None] * F.linear(jacobian, weight)
        norms.append(jacobian.square().sum((1, 2), dtype=torch.float32))
    return hidden, torch.stack(norms, dim=1)


def qr_form(x: Tensor, weights: Layers, biases: Layers, coefficients: Layers) -> tuple[Tensor, Tensor]:
    """Our algebra without the kernel. With W₁ᵀ = QR, the norms depend on R alone: H₁ rows, not D."""
    hidden, slopes = _values(x, weights, biases, coefficients)
    start = weights[0].T
    if len(start) > len(weights[0]):
        # R is the Cholesky factor of W₁W₁ᵀ. That is quicker than linalg.qr, and does not wait for a GPU.
        start = torch.linalg.cholesky_ex(start.T.float() @ start.float(), upper=True).L.to(start.dtype)
    norms = [(slopes[0].square() @ weights[0].square().sum(1)).float()]
    jacobian = start.contiguous()  # of a layer's z, transposed: (B, min(D, H₁), H) after the first layer
    for weight, (before, slope) in zip(weights[1:], pairwise(slopes), strict=True):
        jacobian = F.linear(before[:, None] * jacobian, weight)
        norms.append(((jacobian * jacobian).sum(1) * slope.square()).sum(1, dtype=torch.float32))
    return hidden, torch.stack(norms, dim=1)


def _values(x: Tensor, weights: Layers, biases: Layers, coefficients: Layers) -> tuple[Tensor, Layers]:
    """The last layer's values, and every layer's p'(z)."""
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
        # A wide input starts the stream from a triangular matrix, which saves work in the second layer.
        per_column = 5 if layer == 0 and inputs > first else 8
        flops += (per_column * min(inputs, first) + 8) * fan_in * fan_out
    return flops


def case(suite: Suite, batch: int, widths: tuple[int, ...], target: Target | None = None) -> Case:
    def arguments(draw: Draw) -> tuple[Any, ...]:
        weights = [
            draw.normal(out, fan_in, scale=fan_in**-0.5, grad=True) for fan_in, out in pairwise(widths)
        ]
        biases = [draw.normal(width, scale=0.1, grad=True) for width in widths[1:]]
        cubics = [draw.normal(width, 4, scale=0.03) for width in widths[1:]]
        for cubic in cubics:
            cubic[:, 1] += 1  # near the identity, so that deep layers neither vanish nor overflow
        return draw.normal(batch, widths[0]), weights, biases, [cubic.requires_grad_() for cubic in cubics]

    return Case(
        "dual_stream",
        f"B={batch} {'→'.join(map(str, widths))}",
        suite,
        arguments,
        tilefuse.dual_stream,
        [*pytorch(full_jacobian), *plain_and_compiled("QR form", qr_form)],
        flops=batch * flops_per_sample(widths),
        target=target,
    )


CASES = [
    case("quick", 64, (256, 64, 64)),
    case("cpu", 64, (8, 64, 64)),
    case("cpu", 128, (768, 128, 128)),
    case("cpu", 128, (784, 128, 128, 128, 128)),
    case("cuda", 64, (8, 64, 64)),
    case("cuda", 1024, (768, 128, 128)),
    case("cuda", 4096, (784, 128, 128, 128, 128)),
    case("cuda", 4096, (784, 128, 128, 128, 128)).in_float32(),
]
