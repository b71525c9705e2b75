import pytest


@pytest.mark.op("poly")
def test_poly(benchmark, step):
    benchmark(step)
