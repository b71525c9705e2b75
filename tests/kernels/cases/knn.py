from functools import partial

from tests.kernels.case import H100_BFLOAT16, Case, empty, ones


def step(dtype, queries=10000, rows=50000, width=512, k=20):
    from tilefuse.kernels import knn

    knn.search(empty(queries, width, dtype=dtype), empty(rows, width, dtype=dtype), k, -1)


CASES = [
    Case("benchmark", step, *H100_BFLOAT16),
    Case("each", step, kernels=("_select_kernel", "_unpack_kernel")),
    Case("later_passes", partial(step, k=128), *H100_BFLOAT16, kernels=("_select_kernel",)),
    ones(partial(step, queries=1, rows=1, width=1, k=1)),
]
