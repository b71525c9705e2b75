from functools import partial

import torch

from tests.kernels.case import Case, empty


def step(dtype, views=(10, 2), batch=64, width=256, skip_same=True):
    from tilefuse.kernels import dino_head_loss

    student, teacher = (empty(count, batch, width, dtype=dtype) for count in views)
    weight = empty(65536, width, dtype=dtype)
    arguments = student, weight, teacher, weight, empty(65536), empty(), empty()
    sums, _, statistics = dino_head_loss.forward(*arguments, skip_same)
    dino_head_loss.backward(sums, *arguments, statistics, skip_same, [True, True])


CASES = [
    Case("benchmark", step),
    Case(
        "patches",
        partial(step, views=(1, 1), batch=2001, width=384, skip_same=False),
        (torch.bfloat16,),
        ("sm_90",),
    ),
]
