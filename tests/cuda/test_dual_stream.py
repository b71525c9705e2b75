"""The CUDA kernels' source, run on the host through the public op, the launchers and the bindings."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.cuda.networks import AT_THE_LIMITS, MORE_SAMPLES_THAN_BLOCKS, PAST_THE_LIMITS
from tests.support.accuracy import assert_accurate, assert_same_bits, each_dtype, each_half, label
from tilefuse import reference
from tilefuse.check import dual_stream_call

pytestmark = pytest.mark.usefixtures("emulator")

SHAPES = [
    (1, (1, 1)),
    (3, (3, 17)),  # the stream fills one Quad
    (3, (4, 33, 2)),  # and starts a second
    (9, (13, 5, 9, 17)),
    (64, (8, 64, 64)),
    MORE_SAMPLES_THAN_BLOCKS,
    *AT_THE_LIMITS,
]
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=label)


@each_dtype
@each_shape
def test_values_and_gradients(shape, dtype):
    assert_accurate(dual_stream_call(*shape).to("cpu", dtype))


def test_more_samples_than_forward_blocks():
    assert_accurate(dual_stream_call(2**16 + 3, (2, 3)), wrt=[])


@each_shape
def test_the_order_of_threads_and_blocks_changes_no_bit(emulator, shape):
    call = dual_stream_call(*shape)
    emulator.order = 0
    expected = call.results()
    for order in (1, 2):
        emulator.order = order
        assert_same_bits(call.results(), expected)


def test_x_gets_no_gradient_unless_it_needs_one(emulator):
    call = dual_stream_call(batch=5, widths=(7, 19, 11))
    assert_accurate(call, wrt=set(call.floats()) - {"x"})
    assert (5, 7) not in [tensor.shape for tensor in emulator.allocated]


def spaced(x):
    """With NaN between the elements and around them."""
    return F.pad(x[..., None], (1, 1), value=math.nan)[..., 1]


LAYOUTS = {"spaced": spaced, "by columns": lambda x: spaced(x.t().contiguous()).t()}


@each_dtype
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_strides_change_no_bit(layout, dtype):
    call = dual_stream_call(3, (8, 97, 70)).to("cpu", dtype)
    assert_same_bits(call.map(lambda _, x: layout(x)).results(), call.results())


def test_broadcast_inputs_and_cotangents():
    call = dual_stream_call().map(lambda _, x: x[:1].expand_as(x))

    def summed(function=None):
        return lambda **arguments: sum(x.sum() for x in call.replace(**arguments)(function))

    actual, expected = call.results(summed()), call.results(summed(reference.dual_stream))
    torch.testing.assert_close(actual, expected)


def test_offsets_past_32_bits():
    call = dual_stream_call(3, (3, 3)).to("cpu", torch.bfloat16)
    try:
        storage = torch.empty(2**31 + 64, dtype=torch.bfloat16)  # only the pages that are touched take memory
    except RuntimeError:
        pytest.skip("cannot reserve 4 GiB of addresses")
    starts = iter(range(0, 64, 8))

    def far_apart(_, x):
        return storage.as_strided(x.shape, (2**30, 1)[: x.ndim], next(starts)).copy_(x)

    assert_same_bits(call.map(far_apart).results(), call.results())


@each_half
def test_float32_coefficients_under_autocast(dtype):
    def under_autocast(**arguments):
        with torch.autocast("cpu", dtype):
            return call.replace(**arguments)()

    # Numbers that autocast need not round, so that float32 arithmetic on them gives the same.
    call = dual_stream_call().map(lambda name, x: x if "coefficients" in name else x.to(dtype).float())
    expected = call.results()
    for name in call.floats():
        if "coefficients" not in name:
            expected[f"gradient of {name}"] = expected[f"gradient of {name}"].to(dtype).float()
    assert_same_bits(call.results(under_autocast), expected)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["x", "weights[0]", "weights[1]", "biases[1]", "coefficients[0]"])
def test_a_value_that_is_not_finite_spreads_as_in_the_reference(name, value):
    call = dual_stream_call(3, (5, 9, 7))
    call.tensors()[name].view(-1)[2] = value
    assert_accurate(call)


def test_the_partial_sums_are_bounded(emulator):
    dual_stream_call(100, (1, *[128] * 8)).results()
    assert 2**24 < max(tensor.nbytes for tensor in emulator.allocated) <= 2**25


@pytest.mark.parametrize("widths", PAST_THE_LIMITS.values(), ids=PAST_THE_LIMITS)
def test_the_bindings_refuse_networks_past_the_limits(widths):
    with pytest.raises(ValueError, match=r"needs a (narrower|shallower) network"):
        dual_stream_call(2, widths)()


def test_the_bindings_refuse_shapes_that_do_not_fit():
    call = dual_stream_call(widths=(7, 19, 11)).replace(biases=[torch.zeros(19), torch.zeros(10)])
    with pytest.raises(ValueError, match="shapes that fit each other"):
        torch.ops.tilefuse.dual_stream(*call.arguments.values(), "cuda")
