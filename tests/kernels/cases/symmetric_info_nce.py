from functools import partial

import torch

from tests.kernels.case import H100_BFLOAT16, Case, empty, ones
from tilefuse.backends.tuning.designs import forced_design


def step(dtype, batch=32768, width=768, design="slabs"):
    """As ClipLoss calls it, with a scale that learns."""
    from tilefuse.kernels import symmetric_info_nce

    query, options = empty(batch, width, dtype=dtype), (True, False, "mean", design.startswith("kept"))
    with forced_design(design):
        loss, *saved = symmetric_info_nce.forward(query, query, empty(), *options)
        symmetric_info_nce.backward(loss, query, query, empty(), *saved, *options, [True] * 3)


TILES, BACKWARD = ("_tile_kernel", "_derivative_kernel"), ("_backward_kernel",)
BOTH_CHIPS = (torch.bfloat16,), ("sm_89", "sm_90")
CASES = [
    Case("benchmark", step, kernels=TILES),
    Case("rows", step, *H100_BFLOAT16),
    Case("tf32", step, (torch.float32,), ("sm_89", "sm_90"), tf32=True, kernels=TILES),
    Case("small", partial(step, batch=1024, design="kept_registers"), *BOTH_CHIPS),
    Case(
        "small_tf32",
        partial(step, batch=1024, design="kept_registers"),
        (torch.float32,),
        ("sm_90",),
        tf32=True,
        kernels=BACKWARD,
    ),
    Case("hybrid", partial(step, width=128, design="hybrid"), *BOTH_CHIPS, kernels=BACKWARD),
    Case("registers", partial(step, width=128, design="registers"), *H100_BFLOAT16, kernels=BACKWARD),
    ones(partial(step, batch=1, width=1)),
    ones(partial(step, batch=1, width=1, design="kept_registers"), "ones_kept"),
]
