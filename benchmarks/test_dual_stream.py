import pytest


@pytest.mark.op("dual_stream")
def test_dual_stream(benchmark, step):
    benchmark(step)
