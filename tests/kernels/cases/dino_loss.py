from functools import partial

import torch

from tests.kernels.case import H100_BFLOAT16, Case, empty, ones


def step(dtype, views=(10, 2), batch=32, prototypes=65536, temperature=0.1):
    from tilefuse.kernels import dino_loss, ibot_loss

    student, teacher = (empty(count, batch, prototypes, dtype=dtype) for count in views)
    arguments, ibot = (student, teacher, empty(prototypes), temperature, temperature), views == (1, 1)
    options = not ibot, None if ibot else batch
    sums, statistics = dino_loss.forward(*arguments, *options)
    dino_loss.backward(sums, *arguments, statistics, *options)
    ibot_loss.patch_weights(empty(batch, batch, dtype=torch.bool), batch, batch)


_patches = partial(step, views=(1, 1), batch=16384, prototypes=8192, temperature=empty())

CASES = [
    Case("benchmark", step),
    Case("patches", _patches, *H100_BFLOAT16),
    ones(partial(step, views=(1, 1), batch=1, prototypes=1)),
]
