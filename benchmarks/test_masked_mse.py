import pytest


@pytest.mark.op("masked_mse")
def test_masked_mse(benchmark, step):
    benchmark(step)
