from functools import partial

import torch

from tests.kernels.case import H100_BFLOAT16, Case, empty, ones
from tilefuse.backends.tuning.designs import forced_design


def step(dtype, views=(10, 2), batch=64, width=256, temperature=0.1, design="recomputed", needs=(True, True)):
    from tilefuse.kernels import dino_head_loss

    student, teacher = (empty(count, batch, width, dtype=dtype) for count in views)
    weight, ibot = empty(65536 if width > 1 else 1, width, dtype=dtype), views == (1, 1)
    tensors = student, weight, teacher, weight, empty(len(weight)), temperature, temperature
    tensors += (empty(batch) if ibot else None,)
    options = not ibot, batch, needs
    with forced_design(design):
        loss, _, *gradients = dino_head_loss.forward_with_gradients(*tensors, *options)
    dino_head_loss.scale_gradients(loss, *tensors, *gradients, *options, needs)


_PASSES = "_statistics_kernel", "_loss_kernel"
_patches = partial(step, views=(1, 1), batch=1001, width=384, temperature=empty())

# Exact float32 has the design "stored" alone.
CASES = [
    Case("benchmark", step, kernels=(*_PASSES, "_merge_kernel", "_finish_kernel", "_copy_kernel")),
    Case("tf32", step, (torch.float32,), ("sm_89", "sm_90"), tf32=True, kernels=_PASSES),
    Case("patches", _patches, *H100_BFLOAT16, kernels=_PASSES),
    Case("stored", partial(step, design="stored"), *H100_BFLOAT16, kernels=_PASSES),
    Case("no-gradients", partial(_patches, needs=(False, False)), *H100_BFLOAT16, lowered=False),
    Case("one-sample", partial(step, batch=1, temperature=empty()), *H100_BFLOAT16, lowered=False),
    ones(partial(step, views=(1, 1), batch=1, width=1)),
]
