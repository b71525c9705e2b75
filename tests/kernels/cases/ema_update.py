from functools import partial

import torch

from tests.kernels.case import H100_BFLOAT16, Case, empty


def step(dtype, device="cpu"):
    from tilefuse.kernels import ema_update

    ema_update.update(
        [empty(3072, 768, dtype=dtype)], [empty(3072, 768, dtype=dtype)], torch.ones((), device=device)
    )


CASES = [Case("benchmark", step), Case("weight_on_device", partial(step, device="meta"), *H100_BFLOAT16)]
