from functools import partial
from itertools import pairwise

import torch

from tests.kernels.case import H100_BFLOAT16, Case, empty, ones


def step(dtype, batch=1024, widths=(768, 128, 128)):
    from tilefuse.kernels import dual_stream

    weights = [empty(outputs, inputs, dtype=dtype) for inputs, outputs in pairwise(widths)]
    biases = [empty(width, dtype=dtype) for width in widths[1:]]
    coefficients = [empty(width, 4, dtype=dtype) for width in widths[1:]]
    inputs = empty(batch, widths[0], dtype=dtype), weights, biases, coefficients
    dual_stream.backward(*dual_stream.forward(*inputs), *inputs, needs_x=True)


def single_neurons(dtype):
    step(dtype, batch=1, widths=(1, 1))
    step(dtype, batch=1, widths=(1, 1, 1))
    step(dtype, batch=1, widths=(2, 1, 1, 1, 1))


deep = partial(step, batch=4096, widths=(784, 128, 128, 128, 128))
OF_JACOBIANS = "_tangent_kernel", "_adjoint_kernel", "_norm_kernel", "_norm_backward_kernel"
OF_VALUES = "_layer_kernel", "_layer_backward_kernel", "_parameters_kernel"
CASES = [
    Case("benchmark", step, *H100_BFLOAT16),
    Case("deep", deep, kernels=OF_JACOBIANS + OF_VALUES),
    Case("tf32", deep, (torch.float32,), ("sm_90",), tf32=True, kernels=OF_JACOBIANS),
    Case("narrow", partial(step, batch=64, widths=(8, 64, 64)), *H100_BFLOAT16, kernels=OF_JACOBIANS),
    Case(
        "wide", partial(step, batch=256, widths=(2048, 512, 512, 512)), *H100_BFLOAT16, kernels=OF_JACOBIANS
    ),
    ones(single_neurons),
]
