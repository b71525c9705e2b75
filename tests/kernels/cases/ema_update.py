from tests.kernels.case import Case, empty


def step(dtype):
    from tilefuse.kernels import ema_update

    ema_update.update([empty(3072, 768, dtype=dtype)], [empty(3072, 768, dtype=dtype)], empty())


CASES = [Case("benchmark", step)]
