from functools import partial

import torch

from tests.kernels.case import Case, empty


def step(dtype, side=16, norm_pix=True, needs_images=False):
    from tilefuse.kernels import masked_mse

    length = (224 // side) ** 2
    prediction, images = empty(2048, length, 3 * side**2, dtype=dtype), empty(2048, 3, 224, 224, dtype=dtype)
    inputs = prediction, images, empty(2048, length, dtype=torch.bool)
    loss, hidden_count = masked_mse.forward(*inputs, side, norm_pix)
    masked_mse.backward(loss, *inputs, hidden_count, side, norm_pix, [True, needs_images])


ONCE = (torch.bfloat16,), ("sm_90",)
CASES = [
    Case("benchmark", step),
    Case("small_patches", partial(step, side=4, norm_pix=False), *ONCE),
    Case("large_patches", partial(step, side=56, needs_images=True), *ONCE, may_spill=True),
]
