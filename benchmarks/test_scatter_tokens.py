import pytest


@pytest.mark.op("scatter_tokens")
def test_scatter_tokens(benchmark, step):
    benchmark(step)
