from functools import partial

from tests.kernels.case import Case, empty, ones


def step(dtype, grid=(8, 60, 107), width=384, channels=4, top_k=5, radius=12):
    from tilefuse.kernels import propagate_labels

    reference, labels = empty(*grid, width, dtype=dtype), empty(*grid, channels, dtype=dtype)
    propagate_labels.forward(reference, reference[0], labels, empty(), top_k, radius)


CASES = [Case("benchmark", step), ones(partial(step, grid=(1, 1, 1), width=1, channels=1, top_k=1, radius=1))]
