import pytest


@pytest.mark.op("ibot_head_loss")
def test_ibot_head_loss(benchmark, step):
    benchmark(step)
