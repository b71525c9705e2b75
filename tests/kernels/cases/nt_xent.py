from functools import partial

import torch

from tests.kernels.case import H100_BFLOAT16, Case, empty, ones


def step(dtype, pairs=8192, width=128):
    from tilefuse.kernels import nt_xent

    a, temperature = empty(pairs, width, dtype=dtype), empty()
    loss, statistics = nt_xent.forward(a, a, temperature, "mean")
    nt_xent.backward(loss, a, a, temperature, statistics, "mean", [True, True, False])


OVER_THE_MATRIX = "_sweep_kernel", "_pull_kernel"
CASES = [
    Case("benchmark", step),
    Case("widest", partial(step, width=2048), *H100_BFLOAT16),
    Case(
        "widest_in_99_kb", partial(step, width=2048), (torch.bfloat16,), ("sm_89",), kernels=OVER_THE_MATRIX
    ),
    Case("tf32", step, (torch.float32,), ("sm_90",), tf32=True, kernels=OVER_THE_MATRIX),
    ones(partial(step, pairs=1, width=1)),
]
