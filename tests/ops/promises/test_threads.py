"""Every op is accurate on any number of threads, and gives the same bits each time."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.accuracy import assert_accurate, assert_same_bits
from tilefuse import check

# Enough work to be split among threads. The other samples only get a larger batch.
SIZES = {
    "info_nce-queue": {"batch": 70, "queue": 1500},
    "affinity_readout": {"batch": 1, "references": 900, "targets": 500},
    "gather_tokens": {"batch": 40, "length": 49, "kept": 12, "width": 130},
    "scatter_tokens": {"batch": 40, "length": 49, "kept": 12, "width": 130},
    "embed_visible": {"batch": 70, "patch": 8, "width": 70},
    "masked_mse": {"batch": 70, "patch": 16},
    "poly": {"batch": 1500, "width": 130},
    "dual_stream": {"batch": 70, "widths": (17, 64, 33)},
    "dino_loss": {"batch": 9, "prototypes": 4500},
    "dino_head_loss": {"batch": 37, "prototypes": 2500},
    "ibot_loss": {"batch": 21, "prototypes": 4500},
    "ibot_head_loss": {"batch": 110, "prototypes": 2500},
    "sinkhorn": {"batch": 70, "prototypes": 2500},
    "sinkhorn_center": {"batch": 70, "prototypes": 2500},
    "ema_update_": {"batch": 9000},
    "knn": {"batch": 300, "rows": 500},
    "propagate_labels": {"batch": 17, "columns": 19},
}


def large(sample_name):
    return check.sample(sample_name, **SIZES.get(sample_name, {"batch": 450}))


@pytest.mark.only_on("native")
@pytest.mark.per_backend
@pytest.mark.usefixtures("each_thread_count")
def test_any_number_of_threads(target, sample_name):
    call = large(sample_name)
    assert_accurate(call)
    assert_same_bits(call.results(), call.results())


@pytest.mark.big
@pytest.mark.unpoisoned  # deterministic mode would hide the atomic sums of any PyTorch call in a launcher
def test_the_same_call_gives_the_same_bits(target, sample_name):
    call = large(sample_name).to(target.device)
    first = call.results()
    for _ in range(3):
        assert_same_bits(call.results(), first)


@pytest.mark.only_on("native")
@pytest.mark.per_backend
def test_calls_from_several_python_threads_at_once(target, sample_name):
    """The kernels release the GIL, so they can share no scratch memory."""
    base = large(sample_name)
    calls = [base.map(lambda _, x, k=k: x * (1 - k / 10) if x.is_floating_point() else x) for k in range(3)]
    with ThreadPoolExecutor(len(calls)) as pool:
        together = list(pool.map(check.Call.results, calls))
    torch.testing.assert_close(together, [call.results() for call in calls], rtol=1e-4, atol=1e-3)
