"""Both designs of the top-k, on whole numbers: their products are exact in every dtype, and full of ties."""

import pytest
import torch

import tilefuse
from tests.kernels.case import float32_precision
from tests.support.accuracy import assert_accurate, assert_same_bits, label
from tests.support.flops import assert_flops_as_counted, interpreted_only
from tilefuse import check
from tilefuse.backends.tuning.designs import forced_design
from tilefuse.reference.knn import best_first

pytest.importorskip("triton", reason="Triton is not installed")
pytestmark = pytest.mark.only_on("triton")

from tilefuse.kernels import koleo, top_k, top_k_keys, top_k_slabs, window_slabs  # noqa: E402


def whole_numbers(device, *shape):
    return torch.randint(-2, 3, shape).to(device, torch.float32)


@pytest.fixture(params=["registers", "slabs"])
def design(request, monkeypatch):
    """With the smallest slabs, and splits of a single tile."""
    monkeypatch.setattr("tilefuse.backends.tuning.budget._budget", 0)
    monkeypatch.setattr(top_k_slabs, "_MIN_SPLIT_STEPS", 1)
    with forced_design(request.param):
        yield request.param


@pytest.fixture
def search(design):
    best_keys = (top_k_slabs if design == "slabs" else top_k).best_keys
    return lambda *arguments, **options: top_k_keys.scores_and_indices(best_keys(*arguments, **options))


@pytest.fixture
def short_passes(monkeypatch):
    monkeypatch.setattr(top_k_keys, "MAX_K", 8)


@pytest.mark.parametrize(("count", "rows", "k"), [(3, 520, 19), (5, 17, 17), (130, 5, 2)], ids=label)
def test_ties_across_tiles_splits_and_passes(device, search, short_passes, count, rows, k):
    queries, candidates = whole_numbers(device, count, 3), whole_numbers(device, rows, 3)
    assert_same_bits(search(queries, candidates, k), best_first(queries @ candidates.T, k))


def test_the_order_of_all_kinds_of_float(device, search, short_passes):
    kinds = [0.0, -torch.inf, 1e-30, torch.nan, -0.0, -3e38, torch.inf, -1e-30, -torch.nan, 3e38, -torch.inf]
    scores = torch.tensor([kinds], device=device)
    found, indices = search(scores.new_ones(1, 1), scores.T, len(kinds))
    assert indices[0].tolist() == [3, 8, 6, 9, 2, 0, 4, 7, 5, 1, 10]
    torch.testing.assert_close(found, scores.gather(1, indices), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("start", [0, 1, 126])
def test_a_query_skips_its_own_row(device, search, start):
    rows = whole_numbers(device, 131, 9)
    queries = rows[start : start + 4]
    scores = queries @ rows.T
    scores.diagonal(start).fill_(-torch.inf)
    assert_same_bits(search(queries, rows, 2, own_start=start), best_first(scores, 2))


def test_a_query_skips_its_own_row_in_a_later_slab(device, search):
    rows = torch.eye(131, device=device)
    assert search(rows[1:], rows, 1, own_start=1)[1].count_nonzero() == 0


@pytest.mark.parametrize(("grid", "radius", "k"), [((2, 10, 11), 2, 3), ((1, 3, 9), 1, 9)], ids=label)
def test_windows_across_patches(device, design, short_passes, grid, radius, k):
    """The tiles come in another order than the indices. In the second case the corners run out of matches."""
    reference, target = whole_numbers(device, *grid, 2), whole_numbers(device, *grid[1:], 2)
    labels = torch.randn(*grid, 2, device=device)
    options = {"temperature": 4.0, "top_k": k, "radius": radius}
    assert_accurate(
        check.Call("propagate_labels", reference=reference, target=target, labels=labels, **options)
    )


@pytest.mark.parametrize(("grid", "radius", "k"), [((2, 4, 11), 1, 3), ((1, 3, 9), 1, 9)], ids=label)
def test_windows_across_strips_and_slabs(device, short_passes, monkeypatch, grid, radius, k):
    """The last strip is ragged, and slabs end in the middle of a row."""
    monkeypatch.setattr(window_slabs, "plan", lambda *_: window_slabs.Plan(4, radius, 7, None))
    reference, target = whole_numbers(device, *grid, 2), whole_numbers(device, *grid[1:], 2)
    window = top_k.Window(*grid[1:], radius)
    expected = top_k.best_keys(target.flatten(0, 1), reference.flatten(0, 2), k, window=window)
    actual = window_slabs.best_keys(reference, target, k, radius)
    # Where a window has fewer than k positions, the other keys are empty.
    found = expected >> 32 != top_k_keys.MASKED.value
    assert torch.equal(actual >> 32, expected >> 32)
    assert torch.equal(actual[found], expected[found])


def test_duplicate_rows_tie_exactly(device, design):
    """At both ends of the bank and in several tiles, with products that round."""
    bank, copies = torch.randn(300, 70, device=device), [0, 127, 128, 299]
    bank[copies] = bank[0].clone()
    cosines, indices = tilefuse.knn(bank[:1] + 0.1 * torch.randn(3, 70, device=device), bank, 4)
    assert indices.tolist() == [copies] * 3
    assert (cosines == cosines[:, :1]).all()


def test_koleo_stays_exact_with_tf32_on(device):
    """The last two rows differ in their cosines with the first by less than TF32 resolves."""
    angles = torch.tensor([0, 0.0102, -0.01], device=device)
    x = torch.stack([(0.7 + angles).cos(), (0.7 + angles).sin()], 1)
    with float32_precision("tf32"):
        assert koleo.forward(x, 0, 3, 1e-8, True)[1].tolist() == [2, 0, 0]


@interpreted_only
def test_the_flops_formula(device):
    features, labels = whole_numbers(device, 2, 9, 11, 17).half(), torch.ones(2, 9, 11, 1)

    def step():
        tilefuse.knn(features[0, 0], features.flatten(0, 2), 1)
        tilefuse.propagate_labels(features, features[0], labels, top_k=1, radius=2)

    assert "top_k._top_k_kernel" in assert_flops_as_counted(step)


def test_koleo_with_one_row_nearest_to_all_the_others(device, monkeypatch):
    monkeypatch.setattr(koleo, "SCAN", 4)
    x = torch.linspace(0.3, 0.5, 11, device=device).diag()
    x[:, -1] = 1
    assert_accurate(check.Call("koleo", x=x))
