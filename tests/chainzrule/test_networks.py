import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import tilefuse
from tilefuse.chainzrule import OrdinalHead
from tilefuse.chainzrule.baselines import MLPClassifier, MLPOrdinalClassifier
from tilefuse.chainzrule.fitting import _Supervised
from tilefuse.chainzrule.networks import init_weights
from tilefuse.chainzrule.perceptron import Perceptron
from tilefuse.nn import ChainzRule

PLAIN = {"dreg": 0, "dropout": 0, "spectral_norm": False, "gradient_penalty": 0}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def perceptron(inputs=5, **regularisers):
    network = Perceptron(inputs, [6, 4, 5], nn.Linear(5, 3), **PLAIN | regularisers)
    init_weights(network, torch.Generator().manual_seed(0))
    return network


def test_as_a_head_it_sends_the_penaltys_gradient_to_the_backbone():
    backbone = nn.Sequential(nn.Conv2d(1, 3, 3), nn.Flatten(), nn.LayerNorm(12))
    head, images = ChainzRule(12, [6, 5], 2, noise=0.2), torch.randn(7, 1, 4, 4)

    def gradients():
        _, penalty = head(backbone(images), return_penalty=True)
        return torch.autograd.grad(penalty, list(backbone.parameters()))

    fused = gradients()
    assert all(grad.abs().max() > 1e-3 for grad in fused)
    with tilefuse.backend("reference"):
        assert_close(fused, gradients())


@pytest.mark.parametrize("classes", [2, 3, 7])
def test_the_ordinal_head_is_a_cumulative_logit_model(classes):
    head, x = OrdinalHead(3, classes, dtype=torch.float64), torch.randn(5, 3).double()
    nn.init.normal_(head.gaps)
    cumulative = head(x).exp().cumsum(1)
    assert_close(cumulative[:, -1], torch.ones(5).double())
    thresholds = cumulative[:, :-1].logit() + head.score(x)
    assert_close(thresholds, thresholds[:1].expand_as(thresholds))
    labels = torch.arange(5) % classes
    assert_close(F.cross_entropy(head(x), labels), F.nll_loss(head(x), labels))


def test_the_ordinal_head_starts_uniform_and_is_finite_for_extreme_scores():
    head = OrdinalHead(1, 5)
    head.score = nn.Identity()
    assert_close(head(torch.zeros(1)).exp(), torch.full((5,), 0.2), atol=1e-4, rtol=0)
    far = head(torch.tensor([[-1e30], [1e30]]))
    assert far.isfinite().all()
    assert far.argmax(1).tolist() == [0, 4]


@pytest.mark.parametrize("inputs", [3, 9])
def test_relu_dreg_is_the_layers_squared_jacobians(inputs):
    network, x = perceptron(inputs, dreg=0.5), torch.randn(4, inputs)
    stacks = itertools.accumulate(nn.Sequential(layer, nn.ReLU()) for layer in network.layers)
    jacobians = [torch.autograd.functional.jacobian(stack, x, create_graph=True) for stack in stacks]
    expected = 0.5 * sum(jacobian.square().sum() for jacobian in jacobians) / 4
    output, penalty = network.forward_with_penalty(x, None)
    assert_close((output, penalty), (network(x), expected))
    weights = [layer.weight for layer in network.layers]
    assert_close(*(torch.autograd.grad(value, weights) for value in (penalty, expected)))


def test_the_gradient_penalty_is_per_sample():
    network, x, y = (
        perceptron(gradient_penalty=1e4),
        torch.randn(4, 5, requires_grad=True),
        torch.arange(4) % 3,
    )
    losses = F.cross_entropy(network(x), y, reduction="none")
    (grad,) = torch.autograd.grad(losses.sum(), x)
    expected = (losses + 1e4 * grad.square().sum(1)).mean()
    assert_close(_Supervised(network, F.cross_entropy, None)(x.detach(), y), expected)


def test_the_power_iteration_reaches_the_spectral_norm():
    network, x = perceptron(spectral_norm=True), torch.randn(4, 5)
    for _ in range(100):
        output, _ = network.forward_with_penalty(x, None)
    assert_close(output, network(x))
    assert not torch.allclose(output, perceptron()(x))


def test_dropout_is_active_only_in_training():
    network, x = perceptron(dropout=0.5), torch.randn(4, 5)
    assert_close(network(x), perceptron()(x))
    assert not torch.allclose(network.forward_with_penalty(x, torch.Generator())[0], network(x))


@pytest.mark.parametrize("kind", [MLPClassifier, MLPOrdinalClassifier])
def test_the_baselines_learn(kind):
    X = np.random.default_rng(0).normal(size=(150, 3))
    y = np.digitize(X[:, 0], [-0.5, 0.5])
    assert (
        kind((16,), dreg=1e-3, learning_rate=0.05, max_epochs=6, random_state=0).fit(X, y).score(X, y) > 0.85
    )
