from functools import partial

import torch

from tests.kernels.case import Case, empty


def step(dtype, position_dtype=None):
    from tilefuse.kernels import gather_tokens

    tokens, keep = empty(4096, 196, 768, dtype=dtype), empty(4096, 49, dtype=torch.int64)
    visible = gather_tokens.forward(tokens, keep, empty(196, 768, dtype=position_dtype or dtype))
    gather_tokens.backward(visible, keep, 196, dtype, position_dtype)


CASES = [
    Case("benchmark", step),
    Case("learnt_position", partial(step, position_dtype=torch.float32), (torch.bfloat16,), ("sm_90",)),
]
