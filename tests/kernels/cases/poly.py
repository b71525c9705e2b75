from functools import partial

from tests.kernels.case import Case, empty, ones


def step(dtype, batch=131072, width=1024):
    from tilefuse.kernels import poly

    z, coefficients = empty(batch, width, dtype=dtype), empty(width, 4, dtype=dtype)
    poly.backward(poly.forward(z, coefficients), z, coefficients, [True, True])


CASES = [Case("benchmark", step), ones(partial(step, batch=1, width=1))]
