import math

import pytest
import torch

import tilefuse
from tests.support.accuracy import assert_accurate, each_dtype, each_shape
from tests.support.calls import Launches, with_cotangents
from tilefuse.check import siglip_loss_call


@each_shape(small=[(1, 3), (3, 130), (65, 17)], big=[(200, 128), (777, 33), (97, 600)])
def test_sizes(device, shape, dtype):
    assert_accurate(siglip_loss_call(*shape).to(device, dtype))


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_reductions(device, reduction, normalize):
    call = siglip_loss_call(9, 5, reduction=reduction, normalize=normalize).to(device)
    assert_accurate(call)
    assert_accurate(call, wrt=["bias"])


@each_dtype
@pytest.mark.parametrize(("scale", "bias"), [(10, -10), (117, -13), (1000, 0), (0, 0), (-3, 2)])
def test_scales_and_biases(device, dtype, scale, bias):
    scalars = {"scale": torch.tensor(float(scale)), "bias": torch.tensor(float(bias))}
    assert_accurate(siglip_loss_call(**scalars).to(device, dtype))


def test_a_tiny_loss_keeps_its_digits(device):
    rows = torch.eye(4, device=device)
    loss = tilefuse.siglip_loss(rows, rows, scale=60, bias=-30)
    assert loss.item() == pytest.approx(4 * math.exp(-30), rel=1e-5)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_gradients_that_only_a_loss_scale_makes_visible(device, reduction):
    rows = torch.eye(8)[:4] + 0.05 * torch.randn(4, 8)
    call = siglip_loss_call(a=rows, b=rows.clone(), scale=28.0, bias=-14.0, reduction=reduction)
    call = call.to(device, torch.float16)
    expected = call.to(device).results(tilefuse.reference.siglip_loss)["gradient of a"]
    scaled = call.results(with_cotangents(call, lambda grad: grad * 2**16))["gradient of a"].float() / 2**16
    assert (scaled - expected).norm() < 0.03 * expected.norm()


@pytest.mark.above_kernels
def test_one_pass_over_the_logits_gives_the_gradients(device):
    with Launches() as launches:
        siglip_loss_call().to(device).results()
    assert [x.name() for x, _ in launches.seen] == ["tilefuse::siglip_loss", "tilefuse::siglip_loss_backward"]


@pytest.mark.parametrize("name", ["scale", "bias"])
@pytest.mark.parametrize(
    ("value", "error"),
    [(math.inf, ValueError), (math.nan, ValueError), (torch.ones(2), ValueError), (None, TypeError)],
)
def test_a_wrong_scalar(name, value, error):
    with pytest.raises(error, match=f"^{name} must be"):
        siglip_loss_call(**{name: value})()
