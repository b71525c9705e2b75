from functools import partial

from tests.kernels.case import H100_BFLOAT16, Case, empty, ones


def step(dtype, batch=256, prototypes=65536):
    from tilefuse.kernels import sinkhorn

    logits, temperature = empty(batch, prototypes, dtype=dtype), empty()
    sinkhorn.balance(logits, 0.05, 3)
    sinkhorn.center(logits, temperature, 3)


CASES = [
    Case("benchmark", step, *H100_BFLOAT16),
    Case("each", step, kernels=("_sums_kernel", "_merge_sums_kernel", "_logsumexp_kernel", "_assign_kernel")),
    ones(partial(step, batch=1, prototypes=1)),
]
