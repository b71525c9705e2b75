import pytest


@pytest.mark.op("embed_visible")
def test_embed_visible(benchmark, step):
    benchmark(step)
