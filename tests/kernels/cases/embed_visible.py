from functools import partial

import torch

from tests.kernels.case import Case, empty


def step(dtype, side=16, needs=(False, True, True, False)):
    from tilefuse.kernels import embed_visible

    length = (224 // side) ** 2
    shapes = (1024, 3, 224, 224), (768, 3, side, side), (768,), (length, 768)
    inputs = *(empty(*shape, dtype=dtype) for shape in shapes), empty(1024, length // 4, dtype=torch.int64)
    embed_visible.backward(embed_visible.forward(*inputs), *inputs, needs)


CASES = [
    Case("benchmark", step),
    Case("all_gradients", partial(step, side=14, needs=[True] * 4), (torch.bfloat16,), ("sm_90",)),
]
