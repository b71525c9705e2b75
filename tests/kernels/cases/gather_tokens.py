from functools import partial

import torch

from tests.kernels.case import H100_BFLOAT16, Case, empty, ones


def step(dtype, position_dtype=None, batch=4096, length=196, kept=49, width=768):
    from tilefuse.kernels import gather_tokens

    tokens, keep = empty(batch, length, width, dtype=dtype), empty(batch, kept, dtype=torch.int64)
    visible = gather_tokens.forward(tokens, keep, empty(length, width, dtype=position_dtype or dtype))
    gather_tokens.backward(visible, keep, length, dtype, position_dtype)


CASES = [
    Case("benchmark", step),
    Case("learnt_position", partial(step, position_dtype=torch.float32), *H100_BFLOAT16),
    ones(partial(step, position_dtype=torch.float32, batch=1, length=1, kept=1, width=1)),
]
