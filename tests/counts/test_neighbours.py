"""What knn, koleo, propagate_labels, sinkhorn and ema_update_ launch, at the GPU benchmark's sizes."""

import pytest
import torch

import tilefuse
from tests.kernels.case import float32_precision
from tilefuse.opinfo.core import empty
from tilefuse.opinfo.propagate_labels import pairs_within

pytest.importorskip("triton", reason="Triton is not installed")

from benchmarks.counts.recorder import count

MIB = 2**20


@pytest.fixture
def budget(request, monkeypatch):
    monkeypatch.setattr("tilefuse.backends.tuning.budget._budget", request.param * MIB)
    return request.param * MIB


each_budget = pytest.mark.parametrize("budget", [64, 256], indirect=True)


def knn(queries, rows, width, k, dtype=torch.float32):
    return count(lambda: tilefuse.knn(empty(queries, width, dtype=dtype), empty(rows, width, dtype=dtype), k))


def koleo(batch):
    x, grad = empty(batch, 384, dtype=torch.bfloat16).requires_grad_(), empty()
    return count(lambda: torch.autograd.grad(tilefuse.koleo(x), x, grad))


def propagate_labels(grid, depth, radius, dtype=torch.float32):
    reference, labels = empty(*grid, depth, dtype=dtype), empty(*grid, 4, dtype=dtype)
    return count(lambda: tilefuse.propagate_labels(reference, reference[0], labels, radius=radius))


@each_budget
@pytest.mark.parametrize("k", [20, 200])
def test_knn_in_float32_multiplies_once_in_cublas_within_the_budget(budget, k):
    queries, rows, width = 4000, 100_000, 512
    counts = knn(queries, rows, width, k)
    assert (counts.flops, counts.triton_flops) == (2 * queries * rows * width, 0)
    unit_rows, keys = 4 * (queries + rows) * width, 8 * queries * k
    assert counts.peak_bytes <= 2 * unit_rows + budget + 3 * keys  # the inputs are counted too


@pytest.mark.parametrize(("dtype", "precision"), [(torch.bfloat16, "ieee"), (torch.float32, "tf32")])
def test_the_tensor_cores_write_no_scores(dtype, precision):
    with float32_precision(precision):
        search, tracking = knn(50000, 200000, 512, 20, dtype), propagate_labels((8, 60, 107), 384, 12, dtype)
    assert search.flops == search.triton_flops <= 1.01 * 2 * 50000 * 200000 * 512
    assert (
        tracking.flops
        == tracking.triton_flops
        <= 2.2 * 2 * 8 * pairs_within(60, 12) * pairs_within(107, 12) * 384
    )
    assert search.launches <= 4
    assert tracking.launches <= 3


@pytest.mark.parametrize("batch", [256, 1024, 8192])
def test_koleo_multiplies_once_in_cublas(batch):
    counts = koleo(batch)
    assert (counts.flops, counts.triton_flops) == (2 * batch * batch * 384, 0)
    assert counts.launches <= 7


@each_budget
def test_koleo_stays_within_the_budget(budget):
    assert koleo(32768).peak_bytes <= budget + 1.1 * 4 * 32768 * 384


def test_koleo_avoids_cublas_with_tf32_on():
    with float32_precision("tf32"):
        counts = koleo(8192)
    assert counts.flops == counts.triton_flops == 2 * 8192 * 8192 * 384


@each_budget
def test_propagate_labels_in_float32_multiplies_near_the_windows(budget):
    counts = propagate_labels((8, 60, 107), 384, 12)
    assert counts.triton_flops == 0
    assert counts.flops <= 2 * 8 * (60 * 107) ** 2 * 384 / 4
    assert counts.launches <= 30
    assert counts.peak_bytes <= budget + 3 * 4 * 8 * 60 * 107 * 384


@pytest.mark.parametrize(("grid", "radius"), [((4, 128, 128), None), ((1, 1, 40000), 9000)])
def test_wide_windows_stay_within_the_budget(grid, radius):
    assert propagate_labels(grid, 8, radius).peak_bytes <= tilefuse.memory_budget() + 16 * MIB


@pytest.mark.parametrize(("shape", "launches"), [((2048, 65536), 10), ((256, 3000), 10), ((128, 65536), 13)])
def test_sinkhorn_takes_three_or_four_launches_an_iteration(shape, launches):
    logits = empty(*shape, dtype=torch.bfloat16)
    assignment, center = (
        count(lambda: tilefuse.sinkhorn(logits)),
        count(lambda: tilefuse.sinkhorn_center(logits)),
    )
    assert assignment.launches <= launches
    assert center.launches <= launches - 2
    # Seven reads of the logits, and the float32 assignment.
    assert assignment.bytes <= 1.4 * 9 * logits.nbytes


def test_ema_update_makes_no_scalar_on_the_gpu():
    averages, parameters = [empty(384, 384)], [empty(384, 384)]
    counts = count(lambda: tilefuse.ema_update_(averages, parameters, 0.996))
    # The copy is of the table of addresses. A GPU keeps it for later calls.
    assert [x.name for x in counts.recorded] == ["aten._to_copy", "ema_update._lerp_kernel"]
