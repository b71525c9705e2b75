from functools import partial
from itertools import pairwise

import torch

from tests.kernels.case import Case, empty


def step(dtype, batch=1024, widths=(768, 128, 128)):
    from tilefuse.kernels import dual_stream

    weights = [empty(outputs, inputs, dtype=dtype) for inputs, outputs in pairwise(widths)]
    biases = [empty(width, dtype=dtype) for width in widths[1:]]
    coefficients = [empty(width, 4, dtype=dtype) for width in widths[1:]]
    inputs = empty(batch, widths[0], dtype=dtype), weights, biases, coefficients
    dual_stream.backward(*dual_stream.forward(*inputs), *inputs, needs_x=True)


def next_stream(dtype):
    """The one kernel that the benchmark's two layers do without."""
    from tilefuse.kernels import dual_jacobians

    dual_jacobians.scaled(empty(128, 128, dtype=dtype), empty(256, 128))


ONCE = (torch.bfloat16,), ("sm_90",)
CASES = [
    Case("benchmark", step),
    Case("next_stream", next_stream),
    Case("narrow", partial(step, batch=64, widths=(8, 64, 64)), *ONCE),
    Case("deep", partial(step, batch=256, widths=(768, 128, 128, 128)), *ONCE),
]
