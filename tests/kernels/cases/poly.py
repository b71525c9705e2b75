from tests.kernels.case import Case, empty


def step(dtype):
    from tilefuse.kernels import poly

    z, coefficients = empty(131072, 1024, dtype=dtype), empty(1024, 4, dtype=dtype)
    poly.backward(poly.forward(z, coefficients), z, coefficients, [True, True])


CASES = [Case("benchmark", step)]
