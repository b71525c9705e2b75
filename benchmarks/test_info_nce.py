import pytest


@pytest.mark.op("info_nce")
def test_info_nce(benchmark, step):
    benchmark(step)
