from functools import partial

import torch

from tests.kernels.case import H100_BFLOAT16, Case, empty, ones


def against_a_queue(dtype, batch=4096, length=65536, width=128, skip=(0, 0), temperature=None):
    from tilefuse.kernels import info_nce

    query, queue = empty(batch, width, dtype=dtype), empty(length, width, dtype=dtype)
    temperature = temperature or empty()
    losses, *saved = info_nce.forward(query, query, queue, temperature, *skip, True, True, False)
    info_nce.backward(losses, query, query, queue, temperature, *saved, *skip, True, [True] * 4)


# The cases of nt_xent and of CLIP's loss have its other kernels in each dtype and for each architecture.
CASES = [
    Case("benchmark", against_a_queue, *H100_BFLOAT16),
    Case("rows", against_a_queue, kernels=("_query_loss_kernel", "_negatives_gradient_kernel")),
    Case(
        "256",
        partial(against_a_queue, width=256),
        (torch.bfloat16,),
        ("sm_89", "sm_90"),
        kernels=("_forward_kernel",),
    ),
    Case("tf32", against_a_queue, (torch.float32,), ("sm_90",), tf32=True, kernels=("_forward_kernel",)),
    Case("wide", partial(against_a_queue, width=512), *H100_BFLOAT16),
    Case(
        "bounded",
        partial(against_a_queue, width=512, temperature=0.07),
        *H100_BFLOAT16,
        kernels=("_tile_kernel",),
    ),
    Case("merge", partial(against_a_queue, width=512), kernels=("_merge_kernel",)),
    ones(partial(against_a_queue, batch=1, length=1, width=1, skip=(1, 1))),
]
