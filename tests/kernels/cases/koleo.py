from tests.kernels.case import Case, empty


def step(dtype):
    from tilefuse.kernels import koleo

    x = empty(1024, 768, dtype=dtype)
    total, nearest = koleo.forward(x, 0, len(x), 1e-8)
    koleo.backward(total, x, nearest, 0, 1e-8)


CASES = [Case("benchmark", step)]
