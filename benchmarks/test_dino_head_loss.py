import pytest


@pytest.mark.op("dino_head_loss")
def test_dino_head_loss(benchmark, step):
    benchmark(step)
