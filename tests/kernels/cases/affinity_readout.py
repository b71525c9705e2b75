from functools import partial

import torch

from tests.kernels.case import Case, empty


def step(
    dtype, batch=8, references=3072, targets=1024, width=64, channels=16, needs=(True, True, False, False)
):
    from tilefuse.kernels import affinity_readout

    reference, values = (empty(batch, references, size, dtype=dtype) for size in (width, channels))
    arguments = reference, empty(batch, targets, width, dtype=dtype), values, empty()
    readout, statistics = affinity_readout.forward(*arguments)
    affinity_readout.backward(readout, *arguments, readout, statistics, needs)


def unusual(name, architectures, needs=(True,) * 4, **sizes):
    return Case(name, partial(step, needs=needs, **sizes), (torch.bfloat16,), architectures, may_spill=True)


CASES = [
    Case("benchmark", step),
    Case("split", partial(step, batch=1, needs=[False] * 4)),
    # The shapes at which the tables' settings need the most shared memory.
    unusual("held", ("sm_89", "sm_90"), width=128, channels=128),
    unusual("wide", ("sm_89", "sm_90"), width=128, channels=256),
    unusual(
        "ones", ("sm_80",), (True, False, True, False), batch=1, references=1, targets=1, width=1, channels=1
    ),
    unusual("odd", ("sm_90",), (False, True, False, True), references=77, targets=33, width=300, channels=3),
]
