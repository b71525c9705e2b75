from functools import partial

import torch

from tests.kernels.case import Case, empty


def step(dtype, k=20):
    from tilefuse.kernels import knn

    knn.search(empty(10000, 512, dtype=dtype), empty(50000, 512, dtype=dtype), k, -1)


CASES = [Case("benchmark", step), Case("passes", partial(step, k=128), (torch.bfloat16,), ("sm_90",))]
