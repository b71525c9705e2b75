import pytest


@pytest.mark.op("koleo")
def test_koleo(benchmark, step):
    benchmark(step)
