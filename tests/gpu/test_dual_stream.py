"""The CUDA C++ dual stream at its limits, and when it is chosen. tests/ops has its other tests."""

import pytest

import tilefuse
from tests.cuda.networks import AT_THE_LIMITS, MORE_SAMPLES_THAN_BLOCKS
from tests.support.accuracy import assert_accurate, assert_same_bits, each_dtype, label
from tilefuse import backends
from tilefuse.check import dual_stream_call


@pytest.mark.only_on("cuda")
@pytest.mark.narrow
@each_dtype
@pytest.mark.parametrize("shape", [*AT_THE_LIMITS, MORE_SAMPLES_THAN_BLOCKS], ids=label)
def test_the_largest_narrow_networks(device, shape, dtype):
    assert_accurate(dual_stream_call(*shape).to(device, dtype))


@pytest.mark.parametrize(
    ("batch", "widths", "backend"),
    [(64, (8, 64, 64), "cuda"), (8192, (8, 64, 64), "triton"), (64, (8, 129, 64), "triton")],
    ids=label,
)
def test_the_back_end_follows_the_size(batch, widths, backend):
    if reason := backends.unavailable("cuda", "cuda") or (backends.forced() and "a back end is forced"):
        pytest.skip(reason)
    call = dual_stream_call(batch, widths).to("cuda")
    with tilefuse.backend(backend):
        expected = call.results()
    assert_same_bits(call.results(), expected)


@pytest.mark.only_on("cuda")
@pytest.mark.narrow
def test_forcing_it_on_a_wide_network_raises(device):
    with pytest.raises(RuntimeError, match=r"forced but cannot run dual_stream: .* wider than 128"):
        dual_stream_call(3, (8, 129)).to(device)()
