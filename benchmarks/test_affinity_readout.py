import pytest


@pytest.mark.op("affinity_readout")
def test_affinity_readout(benchmark, step):
    benchmark(step)
