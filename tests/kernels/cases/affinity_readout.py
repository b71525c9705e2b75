from functools import partial

import torch

from tests.kernels.case import H100_BFLOAT16, Case, empty, ones
from tilefuse.backends.tuning.designs import forced_design


def step(dtype, batch=8, references=3072, targets=1024, width=64, channels=16, design="hybrid", needs=2):
    from tilefuse.kernels import affinity_readout

    reference, target = (empty(batch, count, width, dtype=dtype) for count in (references, targets))
    inputs = reference, target, empty(batch, references, channels, dtype=dtype), empty()
    with forced_design(design):
        readout, statistics = affinity_readout.forward(*inputs)
        affinity_readout.backward(readout, *inputs, readout, statistics, [x < needs for x in range(4)])


OVER_THE_MATRIX = "_forward_kernel", "_backward_kernel"
CASES = [
    Case("benchmark", step, (torch.bfloat16,)),
    Case("float16", step, (torch.float16,), kernels=("_from_readout_kernel", "_backward_kernel")),
    # These kernels exist in float32 alone.
    Case("exact", lambda _: step(torch.float32), kernels=("_from_slab_kernel", "_derivative_kernel")),
    Case("tf32", step, (torch.float32,), tf32=True, kernels=("_from_readout_kernel", "_backward_kernel")),
    Case("registers", partial(step, design="registers"), *H100_BFLOAT16, kernels=("_backward_kernel",)),
    Case("wide", partial(step, width=768, design="slabs", needs=4), *H100_BFLOAT16),
    ones(partial(step, batch=1, references=1, targets=1, width=1, channels=1, needs=4)),
]
