from functools import partial

import torch

from tests.kernels.case import H100_BFLOAT16, Case, empty, ones


def step(dtype, parameter_dtype=None, batch=4096, length=196, kept=49, width=512):
    from tilefuse.kernels import scatter_tokens

    visible, keep = empty(batch, kept, width, dtype=dtype), empty(batch, kept, dtype=torch.int64)
    position = empty(length, width, dtype=parameter_dtype or dtype)
    tokens = scatter_tokens.forward(visible, keep, empty(width, dtype=position.dtype), length, position)
    scatter_tokens.backward(tokens, keep, dtype, position.dtype, parameter_dtype)


CASES = [
    Case("benchmark", step),
    Case("learnt_position", partial(step, parameter_dtype=torch.float32), *H100_BFLOAT16),
    ones(partial(step, parameter_dtype=torch.float32, batch=1, length=1, kept=1, width=1)),
]
