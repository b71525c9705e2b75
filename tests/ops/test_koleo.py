import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilefuse
from tests.support.accuracy import assert_accurate, dtypes, each_dtype, each_shape
from tilefuse.check import koleo_call


@each_shape(  # rows, width
    small=[(2, 3), (3, 130), (97, 17)],
    big=[(257, 64), (96, 16), (1100, 33), (70, 2048)],
)
def test_sizes(device, shape, dtype):
    assert_accurate(koleo_call(*shape).to(device, dtype))


@each_dtype
def test_two_equal_rows(device, dtype):
    call = koleo_call(5).to(device, dtype)
    call.arguments["x"][3] = call.arguments["x"][1]
    assert all(x.isfinite().all() for x in call.results().values())
    assert_accurate(call, cancelling=0.1)


def test_equal_rows_give_each_other_no_gradient(device):
    loss, gradient = koleo_call(x=torch.randn(16).repeat(4, 1)).to(device).results().values()
    assert loss.item() == pytest.approx(-math.log(1e-8 * (16**0.5 + 1)))
    assert not gradient.any()


@each_dtype
@pytest.mark.parametrize("batch", [0, 1])
def test_a_row_is_never_its_own_neighbour(device, dtype, batch):
    for name, result in koleo_call(batch).to(device, dtype).results().items():
        assert not result.any(), f"{name} is {result}"


def test_opposite_rows_are_neighbours_if_there_are_no_others(device):
    """A padded row's cosine of 0 would win."""
    row = torch.randn(5, device=device)
    assert tilefuse.koleo(torch.stack([row, -3 * row])).item() == pytest.approx(-math.log(2))


def test_many_rows_with_one_neighbour(device):
    """All their gradients accumulate in that row."""
    x = torch.eye(33) + 3 * torch.eye(33)[0]
    assert_accurate(koleo_call(x=x).to(device))


def test_of_equally_near_rows_the_first_is_the_neighbour(device):
    call = koleo_call(x=torch.eye(5)).to(device)
    nonzero = call.results()["gradient of x"].abs() > 1e-4
    assert nonzero.nonzero().tolist() == [*([0, i] for i in range(1, 5)), *([i, 0] for i in range(1, 5))]


def test_rows_that_nearly_coincide(device):
    """Their distance cannot come from their cosine, which rounds to 1."""
    first = torch.randn(4, 19)
    assert_accurate(koleo_call(x=torch.cat([first, first + 1e-4 * torch.randn(4, 19)])).to(device))


@pytest.mark.parametrize("eps", [1e-8, 0.01])
def test_a_row_shorter_than_eps(device, eps):
    call = koleo_call(9, eps=eps).to(device)
    call.arguments["x"][2] *= eps / 10
    assert_accurate(call)


@given(st.integers(2, 110), st.integers(3, 40), dtypes)
def test_any_call(device, batch, width, dtype):
    torch.manual_seed(0)
    assert_accurate(koleo_call(batch, width).to(device, dtype))


@pytest.mark.parametrize("eps", [0, -1e-8, 1, math.nan, "1e-8"])
def test_a_wrong_eps_is_refused(eps):
    with pytest.raises(ValueError, match="eps must be"):
        koleo_call(eps=eps)()
