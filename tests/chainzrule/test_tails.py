import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tilefuse.chainzrule import tail_ratio
from tilefuse.nn import ChainzRule


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def ratio(norms):
    return pytest.approx(np.percentile(norms, 99) / np.mean(norms), rel=1e-4)


def per_sample_norms(function, *tensors):
    """Each sample's norm, from its own Jacobian."""
    return [
        torch.autograd.functional.jacobian(lambda x, rest=rest: function(x, *rest), x).norm().item()
        for x, *rest in zip(*(tensor.split(1) for tensor in tensors), strict=True)
    ]


def convnet():
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Dropout(), nn.Flatten(), nn.Linear(12, 3)
    return nn.Sequential(nn.ReLU(inplace=True), *layers)


def test_known_values():
    x = torch.arange(1.0, 102)[:, None]
    assert tail_ratio(lambda x: x**2, x) == pytest.approx(100 / 51)
    assert tail_ratio(nn.Linear(1, 3), x) == pytest.approx(1)
    assert tail_ratio(lambda x: 0 * x, x) == 1


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_images_through_batchnorm_and_dropout_and_the_model_is_untouched(context):
    model, x = convnet(), torch.randn(9, 2, 4, 4)
    model(x.clone()).sum().backward()
    model[1].eval()
    evaluated, state = copy.deepcopy(model).eval(), copy.deepcopy(model.state_dict())
    grads = [parameter.grad.clone() for parameter in model.parameters()]
    with context():
        given = x.clone()
        measured = tail_ratio(model, given)
    assert measured == ratio(per_sample_norms(lambda x: evaluated(x.clone()), x))
    assert [layer.training for layer in model] == [True, False, *[True] * 5]
    torch.testing.assert_close((model.state_dict(), given), (state, x), rtol=0, atol=0)
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], grads, rtol=0, atol=0)


def test_a_batchnorm_that_always_mixes_the_samples():
    model = nn.Sequential(nn.BatchNorm1d(3, track_running_stats=False), nn.Tanh())
    x = torch.randn(6, 3)
    jacobian = torch.autograd.functional.jacobian(model, x)
    assert tail_ratio(model, x) == ratio([jacobian[i, :, i].norm().item() for i in range(6)])


def test_the_fused_modules():
    model, x = ChainzRule(4, [6, 5], 3, noise=0.3), torch.randn(9, 4)
    expected = ratio(per_sample_norms(copy.deepcopy(model).double(), x.double()))
    assert tail_ratio(model, x) == expected
    assert tail_ratio(model.with_norms, x) == expected


@pytest.mark.parametrize(
    ("outputs", "y", "loss", "oracle"),
    [
        (3, torch.arange(9) % 3, None, F.cross_entropy),
        (3, torch.arange(9) % 3, nn.MultiMarginLoss(), F.multi_margin_loss),
        (1, torch.arange(9) % 2, None, lambda z, y: F.binary_cross_entropy_with_logits(z[:, 0], y.float())),
        (1, torch.arange(9.0), None, lambda z, y: F.mse_loss(z[:, 0], y)),
    ],
    ids=["classes", "given", "one logit", "floats"],
)
def test_the_tail_ratio_of_a_loss(outputs, y, loss, oracle):
    model, x = ChainzRule(4, [6], outputs, noise=0.3), torch.randn(9, 4)
    assert tail_ratio(model, x, y, loss=loss) == ratio(
        per_sample_norms(lambda x, y: oracle(model(x), y), x, y)
    )


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (torch.sin, {"x": torch.ones(3, 2).long()}, "floating-point"),
        (torch.sin, {"x": torch.ones(0, 2)}, "one sample or more"),
        (torch.sin, {"x": torch.tensor([[1], [torch.nan]])}, "1 of 2 samples is not finite"),
        (torch.sin, {"y": torch.ones(2)}, "3 samples, but y has 2"),
        (torch.sin, {"y": torch.ones(3)}, "give classes as integers"),
        (torch.sin, {"loss": F.mse_loss}, "needs the labels"),
        (torch.sum, {}, "a row for each"),
        (torch.Tensor.detach, {}, "no gradient"),
    ],
)
def test_invalid_arguments(model, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tail_ratio(model, **{"x": torch.ones(3, 2)} | arguments)
