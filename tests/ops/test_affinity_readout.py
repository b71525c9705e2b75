import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.accuracy import assert_accurate, dtypes, each_dtype, each_shape
from tilefuse.check import affinity_readout_call


@each_shape(  # batch, references, targets, width, channels
    small=[(1, 3, 1, 1, 1), (3, 17, 3, 130, 2), (1, 130, 65, 17, 17), (2, 5, 17, 3, 130)],
    big=[
        (2, 400, 200, 64, 16),
        (1, 1500, 401, 33, 3),
        (9, 64, 128, 32, 8),
        (1, 97, 70, 300, 300),
        (1, 130, 33, 2048, 5),
    ],
)
def test_sizes(device, shape, dtype):
    assert_accurate(affinity_readout_call(*shape).to(device, dtype))


@each_dtype
@pytest.mark.parametrize("temperature", [1.0, 0.01, 0.001])
def test_low_temperatures_on_unit_features(device, dtype, temperature):
    call = affinity_readout_call(1, 130, 65, temperature=torch.tensor(temperature))
    call = call.map(
        lambda name, x: x / x.norm(dim=-1, keepdim=True) if name in ("reference", "target") else x
    )
    assert_accurate(call.to(device, dtype))


@pytest.mark.parametrize("offset", [-30.0, 30.0])
def test_scores_far_from_zero(device, offset):
    """Scores near -900 or 900: a padded column's score of 0 would win, or exp would overflow."""
    call = affinity_readout_call(temperature=1.0)
    call.arguments["reference"][..., 0] = 30
    call.arguments["target"][..., 0] = offset
    assert_accurate(call.to(device))


@each_dtype
def test_one_reference_is_copied(device, dtype):
    call = affinity_readout_call(references=1).to(device, dtype)
    torch.testing.assert_close(call()[0], call.arguments["values"].expand(-1, 21, -1))
    assert_accurate(call, cancelling=16)


def test_zero_features_read_the_mean(device):
    call = affinity_readout_call().to(device)
    call.arguments["target"].zero_()
    mean = call.arguments["values"].mean(1, keepdim=True)
    torch.testing.assert_close(call()[0], mean.expand(-1, 21, -1))
    assert_accurate(call)


def test_references_with_a_score_of_minus_infinity_are_ignored(device):
    """They fill the first tile, where an online softmax subtracts -inf from -inf."""
    call = affinity_readout_call(1, 140, 5).to(device)
    call.arguments["target"][..., 0] = 1
    call.arguments["reference"][:, :130, 0] = -torch.inf
    assert call()[0].isfinite().all()
    assert_accurate(call, wrt=["values"])


@given(
    st.integers(1, 2), st.integers(3, 70), st.integers(3, 40), st.integers(1, 40), st.integers(1, 20), dtypes
)
def test_any_call(device, batch, references, targets, width, channels, dtype):
    torch.manual_seed(0)
    assert_accurate(affinity_readout_call(batch, references, targets, width, channels).to(device, dtype))
