from functools import partial

import torch

from tests.kernels.case import H100_BFLOAT16, Case, empty, ones


def step(dtype, batch=1024, width=768, start=0):
    from tilefuse.kernels import koleo

    x = empty(batch, width, dtype=dtype)
    total, nearest = koleo.forward(x, start, batch - start, 1e-8, True)
    koleo.backward(total, x, nearest, start, 1e-8, True)


CASES = [
    Case("benchmark", step, *H100_BFLOAT16),
    Case("each", step, kernels=("_units_kernel", "_select_kernel", "_losses_kernel", "_backward_kernel")),
    Case("tf32", step, (torch.float32,), tf32=True, kernels=("_top_k_kernel",)),
    ones(partial(step, batch=2, width=1, start=1)),
]
