"""`poly`: a cubic polynomial per neuron."""

from functools import partial

import torch
from torch import Tensor

import tilefuse
from tilefuse.opinfo.core import Call, Case, CompileCase, OpInfo, Suite, empty, formula_peers, size_one_case


def poly_call(batch: int = 35, width: int = 19) -> Call:
    """A random call of `tilefuse.poly`, with `z` (B, H) and `coefficients` (H, 4).

    Args:
        batch: B.
        width: H.

    Example:
        >>> from tilefuse.check import poly_call
        >>> (output,) = poly_call(batch=4, width=6)()
        >>> output.shape
        torch.Size([4, 6])
    """
    return Call("poly", z=torch.randn(batch, width), coefficients=torch.randn(width, 4))


# Benchmark


def eager(z: Tensor, coefficients: Tensor) -> Tensor:
    c0, c1, c2, c3 = coefficients.T.contiguous()  # strided rows would not vectorise
    return c0.addcmul(z, c1.addcmul(z, c2.addcmul(z, c3)))


def case(suite: Suite, batch: int, width: int) -> Case:
    return Case(
        "poly",
        f"B={batch} H={width}",
        suite,
        lambda inputs: (inputs.normal(batch, width, grad=True), inputs.normal(width, 4, grad=True)),
        tilefuse.poly,
        formula_peers(eager),
        # Forward reads z and writes the output. Backward reads z and grad_output, and writes the gradient.
        traffic=5 * batch * width,
    )


# Triton kernels


def launch(dtype: torch.dtype, batch: int = 131072, width: int = 1024) -> None:
    from tilefuse.kernels import poly

    z, coefficients = empty(batch, width, dtype=dtype), empty(width, 4, dtype=dtype)
    poly.backward(poly.forward(z, coefficients), z, coefficients, [True, True])


INFO = OpInfo(
    name="poly",
    samples={"poly": poly_call},
    benchmarks=[case("quick", 1024, 512), case("cpu", 4096, 1024), case("cuda", 131072, 1024)],
    sweep={"poly": lambda batch, width: case("cpu", batch, width)},
    growth=lambda n: case("cpu", 4096 * n, 1024),
    compile_cases=[CompileCase("benchmark", launch), size_one_case(partial(launch, batch=1, width=1))],
)
