import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilefuse
from tests.support.accuracy import assert_accurate, assert_same_bits, dtypes, each_dtype, each_shape
from tests.support.calls import reference_of
from tilefuse.check import propagate_labels_call


def call_of(*shape):
    return propagate_labels_call(*shape[:5], top_k=shape[5], radius=shape[6])


def assert_same_matches(call):
    """On features of -1, 0 and 1, whose scores are exact in every dtype and often tie.

    A near tie lets the reference pick another match, and so allows a large error. Here none is allowed.
    """
    call = call.map(lambda name, x: x.round().clamp(-1, 1) if name in ("reference", "target") else x)
    (exact,) = call.map(lambda _, x: x.double())(reference_of(call))
    torch.testing.assert_close(call()[0], exact.to(call.arguments["labels"].dtype))


@each_shape(  # rows, columns, frames, width, channels, top_k, radius
    small=[(1, 1, 1, 1, 1, 1, 0), (3, 9, 2, 17, 17, 3, 1), (9, 2, 1, 130, 2, 4, None)],
    big=[
        (17, 27, 3, 64, 4, 5, 12),
        (16, 8, 2, 16, 16, 5, 8),
        (25, 23, 2, 5, 3, 7, 3),
        (1, 300, 2, 9, 2, 5, 40),
        (130, 1, 9, 9, 130, 20, 7),
        (13, 19, 2, 33, 3, 130, None),
        (9, 9, 2, 1100, 3, 5, 4),
    ],
)
def test_sizes(device, shape, dtype):
    call = call_of(*shape).to(device, dtype)
    assert_accurate(call)
    if shape[3] < 256:  # bfloat16 holds integers exactly up to 256
        assert_same_matches(call)


@each_dtype
def test_a_radius_of_0_copies_one_frames_labels(device, dtype):
    call = propagate_labels_call(3, 9, 1, radius=0).to(device, dtype)
    assert_same_bits(call()[0], call.arguments["labels"][0])


def test_a_window_is_clipped_at_the_border_and_uses_all_its_positions(device):
    """The scores are equal, and below a padded position's 0, so each window gives its mean."""
    call = propagate_labels_call(3, 9, 1, 2, top_k=1000, radius=1).to(device)
    call.arguments["reference"].fill_(-30)
    call.arguments["target"].fill_(30)
    labels = call.arguments["labels"][0].movedim(-1, 0)
    means = torch.nn.functional.avg_pool2d(labels, 3, 1, 1, count_include_pad=False)
    torch.testing.assert_close(call()[0], means.movedim(0, -1))


def test_of_equal_scores_the_earlier_wins(device):
    call = propagate_labels_call(3, 9, top_k=1, radius=1).to(device)
    call.arguments["target"].zero_()
    rows, columns = ((torch.arange(size) - 1).clamp(min=0) for size in (3, 9))
    assert_same_bits(call()[0], call.arguments["labels"][0, rows][:, columns])


@pytest.mark.parametrize("name", ["reference", "labels"])
def test_what_lies_outside_a_window_never_reaches_it(device, name):
    call = propagate_labels_call(3, 9, 1, top_k=9, radius=1).to(device)
    call.arguments[name][0, 0, 0] = torch.nan
    assert call()[0].isnan().any(-1).nonzero().tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]


@pytest.mark.above_kernels
def test_a_radius_beyond_the_frame_is_no_window(device):
    call = propagate_labels_call().to(device)
    assert_same_bits(call.replace(radius=2**40)(), call.replace(radius=None)())


@pytest.mark.parametrize("temperature", [0.001, 100.0])
def test_temperatures(device, temperature):
    assert_accurate(propagate_labels_call(3, 5, temperature=temperature).to(device))


@pytest.mark.above_kernels
def test_tracking_keeps_no_earlier_frame_alive(device):
    """Not even where the features need a gradient, so memory does not grow with the clip's length."""
    labels, alive = torch.rand(3, 4, 2, device=device), weakref.WeakValueDictionary()
    for frame in range(200):
        alive[frame] = features = torch.randn(2, 3, 4, 5, device=device, requires_grad=True)
        labels = tilefuse.propagate_labels(features[:1], features[1], labels[None])
    assert list(alive) == [199]


@given(
    st.integers(1, 10),
    st.integers(1, 18),
    st.integers(1, 2),
    st.integers(1, 7),
    st.none() | st.integers(0, 9),
    dtypes,
)
def test_any_call(device, rows, columns, frames, top_k, radius, dtype):
    torch.manual_seed(0)
    assert_same_matches(call_of(rows, columns, frames, 7, 3, top_k, radius).to(device, dtype))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"frames": 0}, ValueError, "reference must hold at least one frame"),
        ({"top_k": 0}, ValueError, "top_k must be at least 1"),
        ({"radius": -1}, ValueError, "radius must be at least 0"),
        ({"radius": 1.5}, TypeError, "radius must be an integer"),
    ],
)
def test_wrong_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        propagate_labels_call(**options)()
