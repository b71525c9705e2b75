from functools import partial

import torch

from tests.kernels.case import Case, empty


def step(dtype, pairs=8192, width=128):
    from tilefuse.kernels import nt_xent

    a, temperature = empty(pairs, width, dtype=dtype), empty()
    loss, statistics = nt_xent.forward(a, a, temperature, "mean")
    nt_xent.backward(loss, a, a, temperature, statistics, "mean", [True, True, False])


CASES = [
    Case("benchmark", step),
    Case("widest", partial(step, width=2048), (torch.bfloat16,), ("sm_89", "sm_90")),
    # Each size of 1 becomes a constant.
    Case("ones", partial(step, pairs=1, width=1), (torch.bfloat16,), ("sm_80",), may_spill=True),
    Case("tf32", step, (torch.float32,), ("sm_90",), tf32=True),
]
