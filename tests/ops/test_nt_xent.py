import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilefuse
from tests.support.accuracy import assert_accurate, dtypes, each_dtype, each_shape
from tilefuse.check import nt_xent_call


@each_shape(  # pairs, width
    small=[(2, 3), (3, 130), (17, 2), (65, 17)],
    big=[(200, 128), (64, 64), (777, 33), (97, 300), (70, 2048)],
)
def test_sizes(device, shape, dtype):
    assert_accurate(nt_xent_call(*shape, reduction="none").to(device, dtype))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_reductions(device, reduction, interleaved):
    assert_accurate(nt_xent_call(9, 5, interleaved, reduction=reduction, temperature=0.5).to(device))


@each_dtype
@pytest.mark.parametrize("temperature", [100.0, 0.03, 0.01, 0.001])
def test_temperatures(device, dtype, temperature):
    assert_accurate(nt_xent_call(temperature=torch.tensor(temperature), reduction="none").to(device, dtype))


@pytest.mark.big
@pytest.mark.parametrize("temperature", [0.024, 0.01, 0.001])
def test_low_temperatures_across_tiles(device, temperature):
    assert_accurate(
        nt_xent_call(300, 128, temperature=torch.tensor(temperature), reduction="none").to(device)
    )


@pytest.mark.parametrize("temperature", [0.03, 0.02, 0.01])
def test_rows_that_point_away_from_all_others(device, temperature):
    """Every logit of the first row is near -1 / temperature, so a fixed shift would underflow its sum."""
    call = nt_xent_call(9, 5, temperature=temperature, reduction="none")
    a, b = call.arguments["a"], call.arguments["b"]
    a[:, 0] += 20
    b[:, 0] += 20
    a[0, 0] = -20
    assert_accurate(call.to(device))


@each_dtype
def test_positives_that_are_nearly_equal(device, dtype):
    """Late in training the loss is a small difference of two logits near 1 / temperature."""
    call = nt_xent_call(17, 32, temperature=0.1, reduction="none")
    call = call.replace(b=call.arguments["a"] + 0.05 * call.arguments["b"])
    assert_accurate(call.to(device, dtype), cancelling=10 if dtype == torch.float32 else 0)


@each_dtype
def test_identical_rows(device, dtype):
    call = nt_xent_call(a=torch.randn(24).repeat(16, 1), b=None, temperature=0.01)
    results = call.to(device, dtype).results()
    assert results["output 0"].item() == pytest.approx(math.log(15), abs=1e-4)
    assert results["gradient of a"].isfinite().all()


@each_dtype
def test_batches_of_4_then_3_then_1(device, dtype):
    for batch in (4, 4, 3):
        assert_accurate(nt_xent_call(batch, 8).to(device, dtype))
    for name, result in nt_xent_call(1, 8).to(device, dtype).results().items():
        assert not result.any(), f"{name} of one pair alone is {result}"


@each_dtype
@pytest.mark.parametrize("scale", [1e-3, 3e3])
def test_rows_whose_squares_are_outside_the_range_of_float16(device, dtype, scale):
    assert_accurate(nt_xent_call(9).map(lambda _, x: x * scale if x.ndim else x).to(device, dtype))


@each_dtype
def test_a_zero_row(device, dtype):
    call = nt_xent_call(9, reduction="none").to(device, dtype)
    call.arguments["a"][2] = 0
    assert_accurate(call)


def test_rows_shorter_than_the_normalisations_eps(device):
    call = nt_xent_call(9, reduction="none").to(device)
    call.arguments["a"][2] *= 1e-13
    assert_accurate(call)


def test_the_default_temperature(device):
    a, b = torch.randn(2, 5, 8, device=device)
    assert tilefuse.nt_xent(a, b) == tilefuse.nt_xent(a, b, temperature=0.5)


@given(st.integers(2, 40), st.integers(1, 40), st.booleans(), st.floats(0.02, 2), dtypes)
def test_any_call(device, batch, width, interleaved, temperature, dtype):
    torch.manual_seed(0)
    call = nt_xent_call(batch, width, interleaved, temperature=torch.tensor(temperature), reduction="none")
    assert_accurate(call.to(device, dtype))


def test_an_odd_number_of_rows_is_refused():
    with pytest.raises(ValueError, match="a must have an even number of rows; got 5"):
        tilefuse.nt_xent(torch.randn(5, 3))
