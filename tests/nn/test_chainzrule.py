import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.support.calls import Launches
from tilefuse.nn import ChainzRule, PolyLayer


@pytest.mark.parametrize("bias", [True, False])
def test_a_layer_without_noise_starts_as_nn_linear(device, bias):
    torch.manual_seed(0)
    linear = torch.nn.Linear(7, 5, bias)
    torch.manual_seed(0)
    layer = PolyLayer(7, 5, bias, noise=0)
    x = torch.randn(2, 3, 7, device=device)
    assert_close(layer.to(device)(x), linear.to(device)(x))


def test_noise_is_the_cubics_distance_from_the_identity():
    torch.manual_seed(0)
    offsets = PolyLayer(1, 2000, noise=0.05).coefficients - torch.tensor([0, 1, 0, 0])
    assert_close(offsets.square().mean(0).sqrt(), torch.full((4,), 0.05), rtol=0.1, atol=0)


def test_the_penalty_is_the_mean_of_the_layers_squared_jacobians(device):
    model, x = ChainzRule(5, [9, 4], 2, noise=0.1, device=device), torch.randn(3, 5, device=device)
    output, penalty = model(x, return_penalty=True)
    assert_close(output, model(x))
    # Samples do not mix, so the whole batch's Jacobian holds each sample's once.
    networks = [torch.nn.Sequential(*model.layers[:depth]) for depth in (1, 2)]
    jacobians = [torch.autograd.functional.jacobian(network, x, create_graph=True) for network in networks]
    expected = sum(jacobian.square().sum() for jacobian in jacobians) / len(x)
    assert_close(penalty, expected)
    parameters = list(model.layers.parameters())
    grads = [torch.autograd.grad(loss, parameters, materialize_grads=True) for loss in (penalty, expected)]
    assert_close(*grads)


@pytest.mark.parametrize("samples", [(), (0,), (2, 3)], ids=str)
def test_any_leading_dimensions(device, samples):
    model, x = ChainzRule(5, [9, 4], device=device), torch.randn(*samples, 5, device=device)
    output, norms = model.with_norms(x)
    assert (output.shape, norms.shape) == ((*samples, 4), (*samples, 2))
    assert_close(output, model(x))


@pytest.mark.only_on("native", "triton")
def test_the_jacobian_stream_runs_only_for_the_penalty(device):
    model, x = ChainzRule(5, [9, 4], 2, device=device), torch.randn(3, 5, device=device)
    with Launches() as launches:
        model(x)
        model(x, return_penalty=True)
    names = [operator.name() for operator, _ in launches.seen]
    assert names == ["tilefuse::poly", "tilefuse::poly", "tilefuse::dual_stream"]


@pytest.mark.big
@pytest.mark.per_backend
def test_it_learns_xor_and_a_strong_penalty_flattens_it(device):
    x = torch.randn(128, 2, device=device)
    labels = (x.prod(1) > 0).long()

    def train(strength):
        torch.manual_seed(0)
        model = ChainzRule(2, [8, 8], 2, device=device)
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        for _ in range(100):
            logits, penalty = model(x, return_penalty=True)
            optimizer.zero_grad()
            (F.cross_entropy(logits, labels) + strength * penalty).backward()
            optimizer.step()
        return (logits.argmax(1) == labels).float().mean(), penalty

    (accuracy, loose), (_, tight) = train(0.01), train(0.3)
    assert accuracy > 0.9  # far above any linear classifier
    assert tight < loose / 2


def test_the_state_dict_holds_the_whole_model(device):
    saved, loaded = (ChainzRule(5, [9], 2, device=device) for _ in range(2))
    names = ["layers.0.weight", "layers.0.bias", "layers.0.coefficients", "head.weight", "head.bias"]
    assert list(saved.state_dict()) == names
    loaded.load_state_dict(saved.state_dict())
    x = torch.randn(3, 5, device=device)
    assert torch.equal(loaded(x), saved(x))


def test_under_autocast_the_penalty_and_the_gradients_are_float32(device):
    model, x = ChainzRule(5, [9, 4], 2, device=device), torch.randn(3, 5, device=device)
    with torch.autocast(device, torch.bfloat16):
        output, penalty = model(x, return_penalty=True)
    (output.sum() + penalty).backward()
    assert {tensor.dtype for tensor in [penalty, *(p.grad for p in model.parameters())]} == {torch.float32}
    assert_close(penalty, model(x, return_penalty=True)[1], rtol=0.02, atol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((5, []), "hidden_features"),
        ((5, 64), "hidden_features"),
        ((0, [4]), "in_features must be at least 1"),
    ],
)
def test_wrong_widths_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        ChainzRule(*arguments)
