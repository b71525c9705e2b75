from functools import partial

import torch

from tests.kernels.case import H100_BFLOAT16, Case, empty, ones


def step(
    dtype, batch=8, references=3072, targets=1024, width=64, channels=16, needs=(True, True, False, False)
):
    from tilefuse.kernels import affinity_readout

    reference, values = (empty(batch, references, size, dtype=dtype) for size in (width, channels))
    arguments = reference, empty(batch, targets, width, dtype=dtype), values, empty()
    readout, statistics = affinity_readout.forward(*arguments)
    affinity_readout.backward(readout, *arguments, readout, statistics, needs)


def largest(name, **sizes):
    """A shape at which a table's settings need the most shared memory. sm_80 has sm_89's, and more room."""
    kernels = "_sweep_kernel", "_pull_kernel", "_gradient_kernel"
    return Case(
        name,
        partial(step, needs=[True] * 4, **sizes),
        (torch.bfloat16,),
        ("sm_89", "sm_90"),
        may_spill=True,
        kernels=kernels,
    )


CASES = [
    Case("benchmark", step),
    Case("split", partial(step, batch=1), kernels=("_merge_kernel",)),
    Case("few", partial(step, references=50), (torch.float32,), kernels=("_baseline_kernel",)),
    largest("held", width=128, channels=128),
    largest("wide", width=128, channels=256),
    ones(partial(step, batch=1, references=1, targets=1, width=1, channels=1, needs=[True] * 4)),
    Case(
        "odd",
        partial(step, references=77, targets=33, width=300, channels=3, needs=(False, True, False, True)),
        *H100_BFLOAT16,
        lowered=False,
    ),
]
