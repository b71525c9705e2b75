from functools import partial

import torch

from tests.kernels.case import Case, empty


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


CASES = [
    Case("benchmark", against_a_queue),
    Case("wide", partial(against_a_queue, width=512), (torch.bfloat16,), ("sm_89", "sm_90")),
    Case(
        "ones",
        partial(against_a_queue, batch=1, length=1, width=1, skip=(1, 1)),
        (torch.float16,),
        ("sm_80",),
    ),
    Case("symmetric", symmetric, (torch.float16,), ("sm_90",)),
]
