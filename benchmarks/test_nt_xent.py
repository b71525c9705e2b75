import pytest


@pytest.mark.op("nt_xent")
def test_nt_xent(benchmark, step):
    benchmark(step)
