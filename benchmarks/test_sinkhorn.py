import pytest


@pytest.mark.op("sinkhorn")
def test_sinkhorn(benchmark, step):
    benchmark(step)
