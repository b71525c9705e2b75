from functools import partial

import torch

from tests.kernels.case import Case, empty, ones


def step(dtype, grid=(8, 60, 107), width=384, channels=4, top_k=5, radius=12, features=None):
    from tilefuse.kernels import propagate_labels

    reference, labels = empty(*grid, width, dtype=features or dtype), empty(*grid, channels, dtype=dtype)
    propagate_labels.forward(reference, reference[0], labels, empty(), top_k, radius)


smallest = partial(step, grid=(1, 1, 1), width=1, channels=1, top_k=1, radius=1)
H100_FLOAT32 = (torch.float32,), ("sm_90",)
CASES = [
    Case("benchmark", step, (torch.bfloat16, torch.float16)),
    Case(
        "slabs",
        partial(step, features=torch.float32),
        kernels=("_strips_kernel", "_select_kernel", "_weighted_labels_kernel"),
    ),
    Case("tf32", step, *H100_FLOAT32, tf32=True, kernels=("_top_k_kernel",)),
    ones(smallest),
    Case("ones_in_slabs", smallest, *H100_FLOAT32, lowered=False),
]
