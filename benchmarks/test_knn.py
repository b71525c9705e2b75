import pytest


@pytest.mark.op("knn")
def test_knn(benchmark, step):
    benchmark(step)
