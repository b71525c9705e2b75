from functools import partial

import torch

from tests.kernels.case import H100_BFLOAT16, Case, empty, ones
from tilefuse.backends.tuning.designs import forced_design


def step(dtype, pairs=8192, width=128, design="registers", temperature=0.5):
    from tilefuse.kernels import nt_xent

    a, keep = empty(pairs, width, dtype=dtype), design.startswith("kept")
    with forced_design(design):
        loss, *saved = nt_xent.forward(a, a, temperature, "mean", keep)
        nt_xent.backward(loss, a, a, temperature, *saved, "mean", keep, [True, True, False])


REGISTERS = "_forward_kernel", "_backward_kernel"
HALF = torch.bfloat16, torch.float16
CASES = [
    Case("benchmark", step, HALF),
    Case("tf32", step, (torch.float32,), tf32=True),
    Case("256", partial(step, width=256), (torch.bfloat16,), ("sm_89", "sm_90"), kernels=REGISTERS),
    Case("widest", partial(step, width=2048, design="slabs", temperature=empty()), *H100_BFLOAT16),
    Case("small", partial(step, pairs=256, width=512, design="kept_registers"), *H100_BFLOAT16),
    ones(partial(step, pairs=1, width=1)),
]
