import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilefuse
from tests.support.accuracy import assert_accurate, dtypes, each_dtype, each_shape
from tilefuse.check import knn_call

each_bank = pytest.mark.parametrize("rows", [130, pytest.param(2100, marks=pytest.mark.big)])


def assert_right(call):
    assert_accurate(call)
    assert (call()[0].diff() <= 0).all()


@each_shape(  # queries, rows, width, k
    small=[(1, 1, 3, 1), (3, 17, 130, 17), (17, 97, 3, 3)],
    big=[
        (257, 1500, 64, 20),
        (256, 96, 16, 96),
        (1, 20001, 33, 1),
        (530, 193, 5, 17),
        (7, 700, 17, 700),
        (33, 1100, 17, 200),
        (33, 130, 2048, 5),
    ],
)
def test_sizes(device, shape, dtype):
    assert_right(knn_call(*shape).to(device, dtype))


@each_bank
@each_dtype
def test_of_equal_cosines_the_lower_row_comes_first(device, dtype, rows):
    """The rows lie along 40 axes in turn, so the cosines are exactly 1 or 0."""
    axes = torch.eye(40, device=device, dtype=dtype)
    cosines, indices = tilefuse.knn(axes[[39, 5]], axes[torch.arange(rows) % 40], 6)
    for found, values, axis in zip(indices.tolist(), cosines.tolist(), [39, 5], strict=True):
        assert found == sorted(range(rows), key=lambda row: row % 40 != axis)[:6]
        assert values == [row % 40 == axis for row in found]


@each_bank
@pytest.mark.parametrize("rising", [False, True])
def test_a_bank_in_order(device, rows, rising):
    """If the cosines rise, every row displaces an earlier one. All are below a padded row's 0."""
    angles = torch.linspace(1.7, 3, rows, device=device)
    bank = torch.stack([angles.cos(), angles.sin()], dim=1)
    _, indices = tilefuse.knn(bank.new_tensor([[1, 0]]), bank.flip(0) if rising else bank, 4)
    assert indices[0].tolist() == [rows - 1 - i if rising else i for i in range(4)]


def test_a_nan_comes_before_every_number(device):
    call = knn_call(2, k=3).to(device)
    call.arguments["bank"][[120, 7], 0] = torch.nan
    call.arguments["queries"][1, 0] = -torch.nan
    cosines, indices = call()
    assert cosines.isnan().tolist() == [[True, True, False], [True] * 3]
    assert (indices[0, :2].tolist(), indices[1].tolist()) == ([7, 120], [0, 1, 2])


def test_a_query_of_zeros_ties_with_every_row(device):
    cosines, indices = knn_call(k=3).replace(queries=torch.zeros(1, 19)).to(device)()
    assert (cosines.tolist(), indices.tolist()) == ([[0, 0, 0]], [[0, 1, 2]])


@pytest.mark.parametrize(
    ("scale", "dtype"), [(0, torch.float32), (1e-13, torch.float32), (1e4, torch.float16)]
)
def test_very_short_and_very_long_rows(device, scale, dtype):
    call = knn_call(3, 9, k=9)
    call.arguments["bank"][2] *= scale
    call.arguments["queries"][1] *= scale
    assert_right(call.to(device, dtype))


@given(st.integers(1, 20), st.integers(1, 200), st.integers(2, 40), st.integers(1, 20), dtypes)
def test_any_call(device, queries, rows, width, k, dtype):
    torch.manual_seed(0)
    assert_right(knn_call(queries, rows, width, min(k, rows)).to(device, dtype))


@pytest.mark.parametrize(
    ("rows", "k", "error", "message"),
    [
        (3, 4, ValueError, "k is 4, but bank has only 3 rows"),
        (0, 1, ValueError, "k is 1, but bank has only 0 rows"),
        (3, 0, ValueError, "k must be at least 1"),
        (3, 2.0, TypeError, "k must be an integer"),
    ],
)
def test_a_wrong_k_is_refused(rows, k, error, message):
    with pytest.raises(error, match=message):
        knn_call(rows=rows, k=k)()
