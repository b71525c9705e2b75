"""The running top-k's seams, on whole numbers: their products are exact in every dtype, and full of ties."""

import pytest
import torch

from tests.support.accuracy import assert_accurate, assert_same_bits, label
from tilefuse import check
from tilefuse.reference.knn import best_first

pytest.importorskip("triton", reason="Triton is not installed")
pytestmark = pytest.mark.only_on("triton")

from tilefuse.kernels import koleo, top_k  # noqa: E402


def whole_numbers(device, *shape):
    return torch.randint(-2, 3, shape).to(device, torch.float16)


def search(anchors, candidates, k, **options):
    return top_k.scores_and_indices(top_k.best_keys(anchors, candidates, k, **options))


@pytest.fixture
def short_passes(monkeypatch):
    monkeypatch.setattr(top_k, "MOST_KEPT", 8)


@pytest.mark.parametrize(("count", "rows", "k"), [(3, 520, 19), (130, 17, 17)], ids=label)
def test_ties_across_tiles_splits_and_passes(device, short_passes, count, rows, k):
    anchors, candidates = whole_numbers(device, count, 3), whole_numbers(device, rows, 3)
    assert_same_bits(search(anchors, candidates, k), best_first(anchors.float() @ candidates.float().T, k))


def test_the_order_of_all_kinds_of_float(device, short_passes):
    kinds = [0.0, -torch.inf, 1e-30, torch.nan, -0.0, -3e38, torch.inf, -1e-30, -torch.nan, 3e38, -torch.inf]
    scores = torch.tensor([kinds], device=device)
    found, indices = search(scores.new_ones(1, 1), scores.T, len(kinds))
    assert indices[0].tolist() == [3, 8, 6, 9, 2, 0, 4, 7, 5, 1, 10]
    torch.testing.assert_close(found, scores.gather(1, indices), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("start", [0, 1, 126])
def test_an_anchor_passes_over_its_own_row(device, start):
    rows = whole_numbers(device, 131, 9)
    anchors = rows[start : start + 4]
    scores = anchors.float() @ rows.float().T
    scores.diagonal(start).fill_(-torch.inf)
    assert_same_bits(search(anchors, rows, 2, own_start=start), best_first(scores, 2))


@pytest.mark.parametrize(("grid", "radius", "k"), [((2, 10, 11), 2, 3), ((1, 3, 9), 1, 9)], ids=label)
def test_windows_across_patches(device, short_passes, grid, radius, k):
    """The tiles come in another order than the indices. In the second case the corners run out of matches."""
    reference, target = whole_numbers(device, *grid, 2), whole_numbers(device, *grid[1:], 2)
    labels = torch.randn(*grid, 2, device=device)
    options = {"temperature": 4.0, "top_k": k, "radius": radius}
    assert_accurate(
        check.Call("propagate_labels", reference=reference, target=target, labels=labels, **options)
    )


def test_koleo_with_one_row_nearest_to_all_the_others(device, monkeypatch):
    monkeypatch.setattr(koleo, "SCAN", 4)
    x = torch.linspace(0.3, 0.5, 11, device=device).diag()
    x[:, -1] = 1
    assert_accurate(check.Call("koleo", x=x))
