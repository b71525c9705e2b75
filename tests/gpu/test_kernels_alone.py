"""Small launches of every kernel that run no reference, for compute-sanitizer."""

import pytest
import torch

from tests.cuda.networks import AT_THE_LIMITS, MORE_SAMPLES_THAN_BLOCKS
from tests.support.accuracy import assert_same_bits, each_dtype, label
from tilefuse.backends.tuning.designs import forced_design
from tilefuse.check import dual_stream_call


def assert_finite_and_repeatable(call):
    results = call.results()
    assert all(x.cpu().isfinite().all() for x in results.values())
    assert_same_bits(call.results(), results)


@pytest.mark.only_on("triton", "cuda")
@each_dtype
def test_each_sample(call, device, dtype):
    assert_finite_and_repeatable(call.to(device, dtype))


@pytest.mark.only_on("cuda")
@pytest.mark.narrow
@pytest.mark.parametrize("shape", [*AT_THE_LIMITS, MORE_SAMPLES_THAN_BLOCKS], ids=label)
def test_the_largest_narrow_networks(device, shape):
    assert_finite_and_repeatable(dual_stream_call(*shape).to(device))


@pytest.mark.only_on("triton")
@pytest.mark.samples("nt_xent", "info_nce", "info_nce-symmetric", "affinity_readout")
@pytest.mark.parametrize("design", ["registers", "hybrid", "slabs", "kept_slabs", "kept_registers"])
def test_each_design(call, device, design):
    with forced_design(design):
        assert_finite_and_repeatable(call.to(device, torch.bfloat16))
