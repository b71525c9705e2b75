from functools import partial

from tests.kernels.case import H100_BFLOAT16, Case, empty, ones


def step(dtype, batch=1024, width=768, start=0):
    from tilefuse.kernels import koleo

    x = empty(batch, width, dtype=dtype)
    total, nearest = koleo.forward(x, start, batch - start, 1e-8)
    koleo.backward(total, x, nearest, start, 1e-8)


# knn's cases have the search in each dtype and for each architecture.
CASES = [
    Case("benchmark", step, *H100_BFLOAT16),
    Case("each", step, kernels=("_units_kernel", "_distances_kernel", "_repel_kernel")),
    ones(partial(step, batch=2, width=1, start=1)),
]
