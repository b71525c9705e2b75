from functools import partial

import torch

from tests.kernels.case import H100_BFLOAT16, Case, empty, ones


def step(dtype, side=16, needs=(False, True, True, False)):
    from tilefuse.kernels import embed_visible

    length = (224 // side) ** 2
    shapes = (1024, 3, 224, 224), (768, 3, side, side), (768,), (length, 768)
    inputs = *(empty(*shape, dtype=dtype) for shape in shapes), empty(1024, length // 4, dtype=torch.int64)
    embed_visible.backward(embed_visible.forward(*inputs), *inputs, needs)


def one_pixel(dtype):
    from tilefuse.kernels import embed_visible

    shapes = (1, 1, 1, 1), (1, 1, 1, 1), (1,), (1, 1)
    inputs = *(empty(*shape, dtype=dtype) for shape in shapes), empty(1, 1, dtype=torch.int64)
    embed_visible.backward(embed_visible.forward(*inputs), *inputs, [True] * 4)


# Its kernels are those of gather_tokens, whose cases have each dtype and architecture.
CASES = [
    Case("benchmark", step, *H100_BFLOAT16),
    Case("all_gradients", partial(step, side=14, needs=[True] * 4), *H100_BFLOAT16),
    ones(one_pixel),
]
