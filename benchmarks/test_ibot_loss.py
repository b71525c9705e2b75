import pytest


@pytest.mark.op("ibot_loss")
def test_ibot_loss(benchmark, step):
    benchmark(step)
