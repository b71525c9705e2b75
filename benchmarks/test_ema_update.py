import pytest


@pytest.mark.op("ema_update_")
def test_ema_update(benchmark, step):
    benchmark(step)
