from functools import partial

import torch

from tests.kernels.case import H100_BFLOAT16, Case, empty, ones


def against_a_queue(dtype, batch=4096, length=65536, width=128, skip=(0, 0)):
    from tilefuse.kernels import info_nce

    query, queue, temperature = empty(batch, width, dtype=dtype), empty(length, width, dtype=dtype), empty()
    losses, *saved = info_nce.forward(query, query, queue, temperature, *skip, True, True)
    info_nce.backward(losses, query, query, queue, temperature, *saved, *skip, True, [True] * 4)


def symmetric(dtype):
    from tilefuse.kernels import info_nce

    query, temperature = empty(4096, 512, dtype=dtype), empty()
    losses, statistics = info_nce.symmetric_forward(query, query, temperature, False)
    info_nce.symmetric_backward(losses, query, query, temperature, statistics, False, [True] * 3)


# nt_xent's cases have its other kernels in each dtype and for each architecture.
CASES = [
    Case("benchmark", against_a_queue, *H100_BFLOAT16),
    Case("negatives", against_a_queue, kernels=("_negatives_gradient_kernel",)),
    Case(
        "wide",
        partial(against_a_queue, width=512),
        (torch.bfloat16,),
        ("sm_89", "sm_90"),
        kernels=("_sweep_kernel",),
    ),
    Case("symmetric", symmetric, (torch.float16,), ("sm_90",), kernels=("_pull_kernel",)),
    ones(partial(against_a_queue, batch=1, length=1, width=1, skip=(1, 1))),
]
