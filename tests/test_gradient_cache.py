import copy
import functools
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tilefuse
from tests.support.accuracy import assert_same_bits
from tilefuse import cached_backward

pytestmark = pytest.mark.above_kernels
assert_near = functools.partial(assert_close, rtol=1e-4, atol=1e-5)


def network(*middle, width=16):
    return nn.Sequential(nn.Linear(6, width), *middle, nn.Tanh(), nn.Linear(width, 4))


def gradients(*modules):
    return [x.grad for module in modules for x in module.parameters()]


def in_chunks(encoder, x, size):
    """What gradient caching must equal where chunks matter, with every chunk's graph kept."""
    return torch.cat([encoder(chunk) for chunk in x.split(size)])


@pytest.mark.parametrize("chunk_size", [1, 4, 10, 99, (3, 7)], ids=str)
def test_the_gradients_are_the_whole_batchs_and_accumulate(chunk_size, device):
    encoder = network().to(device)
    criterion = tilefuse.nn.NTXentLoss(nn.Parameter(torch.tensor(0.3))).to(device)
    whole, whole_criterion = copy.deepcopy((encoder, criterion))
    for _ in range(2):
        views = list(torch.randn(2, 10, 6, device=device))
        loss = cached_backward(encoder, views, criterion, chunk_size=chunk_size)
        expected = whole_criterion(*map(whole, views))
        expected.backward()
        assert not loss.requires_grad
        assert_near((loss, gradients(encoder, criterion)), (expected, gradients(whole, whole_criterion)))


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = network(), nn.Embedding(9, 4)
        self.logit_scale = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("ones", torch.ones(1).expand(4))

    def encode_text(self, tokens, mask, power=1):
        words = (self.text(tokens) * mask[..., None] * self.ones).sum(1)
        return {"features": words**power, "lengths": mask.sum(1), "unused": words.exp()}

    def loss(self, images, texts):
        return tilefuse.nn.ClipLoss()(
            images, texts["features"] / texts["lengths"][:, None], self.logit_scale.exp()
        )


@pytest.mark.parametrize("by_keyword", [False, True])
def test_two_encoders_with_several_arguments_and_outputs(by_keyword):
    model = TwoTowers()
    whole, images = copy.deepcopy(model), torch.randn(7, 6)
    texts = {
        "tokens": torch.randint(9, (7, 3)),
        "mask": torch.ones(7, 3, dtype=torch.bool).tril(),
        "power": 2,
    }
    inputs = [images, texts if by_keyword else tuple(texts.values())]
    cached_backward([model.image, model.encode_text], inputs, model.loss, chunk_size=3)
    whole.loss(whole.image(images), whole.encode_text(**texts)).backward()
    assert_near(gradients(model), gradients(whole))


def test_a_frozen_encoder_runs_once():
    query, key, calls = network(), network().requires_grad_(False), []
    key.register_forward_hook(lambda *_: calls.append(1))
    whole, views = copy.deepcopy(query), list(torch.randn(2, 8, 6))
    cached_backward([query, key], views, tilefuse.nt_xent, chunk_size=4)
    assert len(calls) == 2
    tilefuse.nt_xent(whole(views[0]), key(views[1])).backward()
    assert_near(gradients(query), gradients(whole))


def test_gradients_flow_back_through_the_inputs():
    stem, encoder, x = nn.Linear(3, 12), network().requires_grad_(False), torch.randn(7, 3)
    whole = copy.deepcopy(stem)
    cached_backward(encoder, stem(x).tanh().chunk(2, 1), tilefuse.nt_xent, chunk_size=3)
    tilefuse.nt_xent(*map(encoder, whole(x).tanh().chunk(2, 1))).backward()
    assert_near(gradients(stem), gradients(whole))


class Drift(nn.Module):
    """Reads a buffer, and replaces it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("factor", torch.ones(()))

    def forward(self, x):
        self.factor = self.factor * 1.1
        return x * self.factor


LAYERS = {
    "dropout": lambda: nn.Dropout(0.5),
    "batch norm": lambda: nn.BatchNorm1d(16),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)),
    "replaced buffer": Drift,
}


@pytest.mark.parametrize("layer", LAYERS)
def test_random_numbers_and_buffers_are_as_after_one_pass(layer, device):
    encoder, views = network(LAYERS[layer]()).to(device), list(torch.randn(2, 11, 6, device=device))
    plain = copy.deepcopy(encoder)

    def noisy(a, b):
        return tilefuse.nt_xent(a + torch.rand_like(a), b)

    def outcome(model, loss):
        return loss, gradients(model), model.state_dict(), torch.rand(3), torch.rand(3, device=device)

    torch.manual_seed(1)
    actual = outcome(encoder, cached_backward(encoder, views, noisy, chunk_size=4))
    torch.manual_seed(1)
    loss = noisy(*(in_chunks(plain, x, 4) for x in views))
    loss.backward()
    assert_near(actual, outcome(plain, loss))


def test_what_the_loss_writes_into_the_encoders_buffers_stays():
    model = network()
    model[1].criterion = tilefuse.nn.NTXentLoss(memory_bank_size=(9, 4))
    plain, views = copy.deepcopy(model), list(torch.randn(2, 5, 6))
    cached_backward(model, views, model[1].criterion, chunk_size=2)
    plain[1].criterion(*map(plain, views))
    assert_near(model.state_dict(), plain.state_dict())


def test_autocast_and_a_scaler(device):
    encoder, views = network().to(device), list(torch.randn(2, 8, 6, device=device))
    plain, scaler = copy.deepcopy(encoder), torch.amp.GradScaler(device, init_scale=256)
    seen = []
    encoder[0].weight.register_hook(lambda _: seen.append(torch.is_autocast_enabled(device)))

    def tied(model):  # the loss uses a weight that autocast has already cast for the encoder
        return lambda a, b: tilefuse.nt_xent(a, b) + model[0](views[0]).float().square().mean()

    with torch.autocast(device, torch.float16):
        loss = cached_backward(encoder, views, tied(encoder), chunk_size=3, scaler=scaler)
        expected = tied(plain)(*map(plain, views))
    (256 * expected).backward()
    assert seen == [False] * 7
    assert_close(loss, expected, rtol=2e-3, atol=0)
    for grad, exact in zip(gradients(encoder), gradients(plain), strict=True):
        assert (grad - exact).norm() < 5e-3 * exact.norm()
    optimizer = torch.optim.SGD(encoder.parameters(), lr=0)
    scaled = encoder[0].weight.grad.clone()
    scaler.unscale_(optimizer)
    assert_same_bits(encoder[0].weight.grad, scaled / 256)


def peak_saved_bytes(step):
    """The most that autograd held for backward passes at one time."""
    now = peak = 0

    class Saved:
        def __init__(self, tensor):
            nonlocal now, peak
            self.tensor = tensor.detach()
            now += tensor.nbytes
            peak = max(peak, now)
            weakref.finalize(self, release, tensor.nbytes)

    def release(size):
        nonlocal now
        now -= size

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        step()
    return peak


def test_a_batch_of_8192_holds_the_activations_of_256(unforced):
    encoder, views = network(width=512), list(torch.randn(2, 8192, 6))
    one_chunk = peak_saved_bytes(lambda: encoder(views[0][:256]).sum().backward())
    cached = peak_saved_bytes(lambda: cached_backward(encoder, views, tilefuse.nt_xent, chunk_size=256))
    plain = peak_saved_bytes(lambda: tilefuse.nt_xent(*map(encoder, views)).backward())
    assert cached == one_chunk
    assert plain > 60 * one_chunk


X = torch.ones(4, 6)
REFUSED = {
    "inputs must be a list": (TypeError, {"inputs": X}),
    "a module or a module's method": (TypeError, {"encoders": lambda x: x}),
    "encoders has 3 entries, but inputs has 2": (ValueError, {"encoders": [nn.Tanh()] * 3}),
    "chunk_size must be at least 1": (ValueError, {"chunk_size": 0}),
    r"inputs\[1\] must hold tensors with one first": (ValueError, {"inputs": [X, (X, X[:3])]}),
    r"inputs\[0\] must hold tensors": (ValueError, {"inputs": [["a text"], X]}),
    "a row for each of its 2 samples": (ValueError, {"encoders": nn.Flatten(0)}),
    "lazy layers": (ValueError, {"encoders": nn.LazyLinear(3)}),
    "loss must return a tensor of one element": (ValueError, {"loss": torch.add}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_arguments_are_refused(message):
    error, changes = REFUSED[message]
    with pytest.raises(error, match=message):
        cached_backward(
            **{"encoders": network(), "inputs": [X, X], "loss": tilefuse.nt_xent, "chunk_size": 2} | changes
        )


def test_it_refuses_to_run_without_gradients():
    with torch.no_grad(), pytest.raises(RuntimeError, match="no_grad"):
        cached_backward(network(), [X, X], tilefuse.nt_xent, chunk_size=2)


class Standardizing(nn.Linear):
    def forward(self, x, mask):
        mask[:, :2] = 1 - mask[:, :2]
        return super().forward(x.sub_(0.5) * mask)


def test_an_encoder_and_a_loss_that_work_in_place():
    def loss(a, b):
        return tilefuse.nt_xent(a.mul_(2), b)

    encoder, views = Standardizing(5, 4), torch.rand(2, 2, 10, 5)
    before = views.clone()
    tilefuse.cached_backward(encoder, [tuple(x) for x in views], loss, chunk_size=4)
    assert torch.equal(views, before)
    expected = torch.autograd.grad(loss(*[encoder(*map(torch.clone, x)) for x in views]), encoder.weight)
    torch.testing.assert_close(encoder.weight.grad, expected[0])


def test_a_sentence_transformer(tmp_path):
    from tests.integrations.models import text_encoder

    def loss(first, second):
        assert first["modality"] == "text"
        return tilefuse.info_nce(first["sentence_embedding"], second["sentence_embedding"])

    model, words = text_encoder(tmp_path).eval(), ["owl", "heron", "finch", "wren", "swift"]
    features = [model.preprocess(x) for x in (words, [word[1:] for word in words])]
    tilefuse.cached_backward(model, [(x,) for x in features], loss, chunk_size=2)
    weight = next(model.parameters())
    (expected,) = torch.autograd.grad(loss(*map(model, features)), weight)
    torch.testing.assert_close(weight.grad, expected, rtol=1e-4, atol=1e-4)
