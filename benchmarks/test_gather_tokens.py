import pytest


@pytest.mark.op("gather_tokens")
def test_gather_tokens(benchmark, step):
    benchmark(step)
