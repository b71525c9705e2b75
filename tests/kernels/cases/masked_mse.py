from functools import partial

import torch

from tests.kernels.case import H100_BFLOAT16, Case, empty, ones


def step(dtype, side=16, norm_pix=True, needs_images=False, batch=2048, channels=3, pixels=224):
    from tilefuse.kernels import masked_mse

    length = (pixels // side) ** 2
    prediction = empty(batch, length, channels * side**2, dtype=dtype)
    images = empty(batch, channels, pixels, pixels, dtype=dtype)
    inputs = prediction, images, empty(batch, length, dtype=torch.bool)
    loss, hidden_count = masked_mse.forward(*inputs, side, norm_pix)
    masked_mse.backward(loss, *inputs, hidden_count, side, norm_pix, [True, needs_images])


def one_patch(dtype):
    step(dtype, side=1, norm_pix=False, needs_images=True, batch=1, channels=1, pixels=1)
    step(dtype, side=2, needs_images=True, batch=1, channels=1, pixels=2)


CASES = [
    Case("benchmark", step),
    Case("small_patches", partial(step, side=4, norm_pix=False), *H100_BFLOAT16),
    # The most shared memory, on the chip with the least.
    Case(
        "largest_held",
        partial(step, side=32, channels=4, needs_images=True),
        (torch.float32,),
        ("sm_89",),
        may_spill=True,
    ),
    Case("large_patches", partial(step, side=56, needs_images=True), *H100_BFLOAT16, lowered=False),
    ones(one_patch),
]
