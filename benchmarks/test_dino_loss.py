import pytest


@pytest.mark.op("dino_loss")
def test_dino_loss(benchmark, step):
    benchmark(step)
