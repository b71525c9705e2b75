import pytest


@pytest.mark.op("clip_loss")
def test_clip_loss(benchmark, step):
    benchmark(step)
