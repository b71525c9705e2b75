from tests.kernels.case import Case, empty


def step(dtype):
    from tilefuse.kernels import propagate_labels

    reference, labels = empty(8, 60, 107, 384, dtype=dtype), empty(8, 60, 107, 4)
    propagate_labels.forward(reference, reference[0], labels, empty(), 5, 12)


CASES = [Case("benchmark", step)]
