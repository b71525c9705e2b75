from functools import partial

import torch

from tests.kernels.case import Case, empty


def step(dtype, parameter_dtype=None):
    from tilefuse.kernels import scatter_tokens

    visible, keep = empty(4096, 49, 512, dtype=dtype), empty(4096, 49, dtype=torch.int64)
    position = empty(196, 512, dtype=parameter_dtype or dtype)
    tokens = scatter_tokens.forward(visible, keep, empty(512, dtype=position.dtype), 196, position)
    scatter_tokens.backward(tokens, keep, dtype, position.dtype, parameter_dtype)


CASES = [
    Case("benchmark", step),
    Case("learnt_position", partial(step, parameter_dtype=torch.float32), (torch.bfloat16,), ("sm_90",)),
]
