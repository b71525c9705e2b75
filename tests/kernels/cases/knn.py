from functools import partial

import torch

from tests.kernels.case import H100_BFLOAT16, Case, empty, ones

FLOAT32, HALVES = (torch.float32,), (torch.bfloat16, torch.float16)


def step(dtype, queries=10000, rows=50000, width=512, k=20):
    from tilefuse.kernels import knn

    knn.search(empty(queries, width, dtype=dtype), empty(rows, width, dtype=dtype), k, -1)


smallest = partial(step, queries=1, rows=1, width=1, k=1)
CASES = [
    Case("benchmark", step, *H100_BFLOAT16),
    Case("each", step, HALVES, kernels=("_top_k_kernel", "_unpack_kernel")),
    Case("tf32", step, FLOAT32, tf32=True, kernels=("_top_k_kernel", "_unpack_kernel")),
    Case("later_passes", partial(step, k=128), *H100_BFLOAT16, kernels=("_top_k_kernel",)),
    Case("slabs", partial(step, k=128), FLOAT32, ("sm_90",), kernels=("_select_kernel",)),
    ones(smallest),
    Case("ones_in_slabs", smallest, FLOAT32, ("sm_90",), lowered=False),
]
