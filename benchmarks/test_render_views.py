import pytest


@pytest.mark.op("render_views")
def test_render_views(benchmark, step):
    benchmark(step)
