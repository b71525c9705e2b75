import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilefuse
from tests.support.accuracy import assert_accurate, dtypes, each_shape, label
from tilefuse.check import NEIGHBOURS, ULPS, poly_call


@each_shape(  # rows, width
    small=[(1, 1), (3, 130), (130, 3), (65, 17)],
    big=[(1000, 128), (5001, 7), (33, 2051)],
)
def test_sizes(device, shape, dtype):
    assert_accurate(poly_call(*shape).to(device, dtype))


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 3)], ids=label)
def test_any_leading_dimensions(device, leading):
    assert_accurate(poly_call(width=5).replace(z=torch.randn(*leading, 5)).to(device))


def test_second_and_third_derivatives_are_right(device):
    sample = poly_call(9, 5)

    def derivatives(poly, call):
        call = call.tracked()
        leaves, total, found = list(call.floats().values()), call(poly)[0].sin().sum(), []
        for _ in range(3):
            found += torch.autograd.grad(total, leaves, create_graph=True)
            total = found[-2].tanh().sum() + found[-1].tanh().sum()
        return found

    def errors(poly, call):
        exact = derivatives(tilefuse.reference.poly, call.to(device, torch.float64))
        pairs = zip(derivatives(poly, call.to(device)), exact, strict=True)
        return torch.tensor([((x - y).abs().max() / y.abs().max()).item() for x, y in pairs])

    # As in `check.measure`, the reference's own error is its worst on inputs that differ in their last bits.
    eps = torch.finfo().eps
    nearby = [
        sample.map(lambda _, x: x * (1 + eps * (4 * torch.rand_like(x) - 2))) for _ in range(NEIGHBOURS)
    ]
    own = torch.stack([errors(tilefuse.reference.poly, call) for call in [sample, *nearby]]).amax(0)
    assert own.max() < 0.01
    assert (errors(tilefuse.poly, sample) <= 2 * own + ULPS * eps).all()


@given(st.integers(1, 70), st.integers(1, 70), dtypes)
def test_any_call(device, rows, width, dtype):
    torch.manual_seed(0)
    assert_accurate(poly_call(rows, width).to(device, dtype))


def test_a_scalar_is_refused():
    with pytest.raises(TypeError, match="z must be a tensor of shape"):
        tilefuse.poly(torch.tensor(1.0), torch.ones(1, 4))
