"""Every op takes three dtypes, mixed ones as PyTorch does, and autocast; float64 goes to the reference."""

import itertools
import re

import pytest
import torch

from tests.support.accuracy import assert_accurate, assert_same_bits, each_half, label, with_dtypes
from tests.support.calls import Launches, arrays, each_sample, reference_of
from tilefuse import check
from tilefuse.backends import KERNEL_DTYPES

# The arguments whose dtype may differ from the others'. The rest are operands of one matrix product.
PROMOTED = {
    "gather_tokens": ["position"],
    "scatter_tokens": ["visible", "mask_token", "position"],
    "embed_visible": ["position"],
    "masked_mse": ["images"],
    "poly": ["coefficients"],
    "dino_loss": ["teacher", "center"],
    "dino_head_loss": ["center"],
    "ibot_loss": ["teacher", "center"],
    "ibot_head_loss": ["center"],
    "ema_update_": ["averages[1]", "parameters[0]", "parameters[1]"],
    "propagate_labels": ["labels"],
}
MIXES = [
    (torch.float32, torch.bfloat16),
    (torch.bfloat16, torch.float32),
    (torch.float16, torch.float32),
    (torch.float16, torch.bfloat16),
]


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=label)
def test_each_dtype(call, device, dtype):
    assert_accurate(call.to(device, dtype))


@pytest.mark.samples(*PROMOTED)
def test_mixed_dtypes_promote(call, device):
    for name, (usual, odd) in itertools.product(PROMOTED[call.op], MIXES):
        assert_accurate(with_dtypes(call.to(device, usual), **{name: odd}))


@each_sample
def test_mixed_dtypes_in_a_matrix_product_are_refused(sample_name):
    call = check.sample(sample_name)
    operands = [name for name in arrays(call)[1:] if name not in PROMOTED.get(call.op, ())]
    for name in operands:
        with pytest.raises(TypeError, match=rf"{re.escape(name)} is torch\.bfloat16"):
            with_dtypes(call, **{name: torch.bfloat16})()


@pytest.mark.per_backend
@each_half
def test_autocast(call, device, dtype):
    """The first tensor is in float32, and then in autocast's dtype, as a layer's output would be."""
    with torch.autocast(device, dtype):
        assert_accurate(call)
        call = with_dtypes(call, **{arrays(call)[0]: dtype})
        assert_accurate(call)
        assert all(output.dtype == torch.float32 for output in call() if output.ndim == 0)


@pytest.mark.above_kernels
@pytest.mark.parametrize("op", ["nt_xent", "info_nce", "affinity_readout"])
def test_a_temperature_of_any_dtype_and_shape(device, op):
    for temperature in (torch.tensor([0.25]), torch.tensor(0.25).bfloat16(), torch.tensor(0.25).double()):
        call = check.sample(op, batch=3).to(device)
        expected = call.replace(temperature=torch.tensor(0.25, device=device)).results()
        expected["gradient of temperature"] = (
            expected["gradient of temperature"].to(temperature).view_as(temperature)
        )
        assert_same_bits(call.replace(temperature=temperature).results(), expected)


@each_sample
def test_float64_goes_to_the_reference(unforced, sample_name):
    call = check.sample(sample_name).to("cpu", torch.float64)
    with Launches() as launches, torch.autocast("cpu", torch.bfloat16):
        results = call.results()
    assert not launches.seen
    torch.testing.assert_close(results, call.results(reference_of(call)))


@each_sample
def test_other_devices_go_to_the_reference(unforced, sample_name):
    call = check.sample(sample_name)
    shapes = [(x.shape, x.dtype, "meta") for x in call(reference_of(call))]
    with Launches() as launches:
        assert [(x.shape, x.dtype, x.device.type) for x in call.to("meta")()] == shapes
    assert not launches.seen
