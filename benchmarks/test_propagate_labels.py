import pytest


@pytest.mark.op("propagate_labels")
def test_propagate_labels(benchmark, step):
    benchmark(step)
