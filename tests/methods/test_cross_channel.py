"""Colourisation and split-brain."""

import pytest
import torch
import torch.nn.functional as F

from tests.methods import small
from tilefuse.encoders.channels import lab_channels
from tilefuse.methods import settings_for
from tilefuse.methods.targets import Bins, color_bins, lightness_bins


def seeded():
    return torch.Generator().manual_seed(0)


def depth_batch():
    """HHA is a copy of RGB, clamped above 0 so that no depth is missing."""
    pixels, sizes = small.batch()
    return pixels.clamp(min=1).repeat(1, 2, 1, 1), sizes


@pytest.mark.parametrize(
    ("name", "options", "sources"),
    [
        ("colorization", {}, {"ab": "l"}),
        ("split-brain", {}, {"ab": "l", "l": "ab"}),
        ("split-brain", {"channels": "rgbd"}, {"hha": "rgb", "l": "hha", "ab": "hha"}),
    ],
)
def test_a_prediction_depends_only_on_its_source_channels(name, options, sources):
    method = small.build(name, **options)
    views = method.views(depth_batch() if options else small.batch(), seeded())
    channels = {key: x.clone().requires_grad_() for key, x in method.channels(*views).items()}
    for target, outputs in method.outputs(channels).items():
        found = torch.autograd.grad(outputs.sum(), channels, allow_unused=True, retain_graph=True)
        assert [key for key, x in found.items() if x is not None] == [sources[target]]
    method(*views).backward()
    assert all(x.grad is not None for x in method.parameters())  # DDP rejects unused parameters
    assert set(method.metrics()) == {f"{target}_error" for target in sources}


def test_the_error_is_in_lab_units():
    method = small.build("colorization", loss="regression")
    for parameter in method.decoders["ab"][-1].parameters():
        parameter.data.zero_()
    red = (torch.tensor([1.0, 0, 0])[:, None, None].expand(2, 3, 16, 16),)  # a is 80.09 and b 67.20
    method(*method.views(red, seeded()))
    assert method.metrics()["ab_error"] == pytest.approx(((80.09**2 + 67.20**2) / 2) ** 0.5, abs=0.02)


def test_every_colour_and_lightness_has_a_bin():
    lab = lab_channels(4 * torch.randn(1, 3, 40, 40, generator=seeded()))
    for bins, name, half in ((color_bins(), "ab", 5.5), (lightness_bins(), "l", 1.001)):
        distances = torch.cdist(lab[name][0].flatten(1).T, bins.centres, p=torch.inf)
        assert 50 * distances.amin(1).max() <= half
    assert (color_bins().outputs, lightness_bins().outputs) == (260, 50)


@pytest.mark.parametrize("soft", [False, True])
def test_the_loss_is_the_cross_entropy_with_the_nearest_bins(soft):
    bins = color_bins(soft)
    truth, outputs = torch.rand(2, 2, 3, 3, generator=seeded()) - 0.5, torch.randn(2, bins.outputs, 3, 3)
    squares = (50 * (truth[:, None] - bins.centres[..., None, None])).square().sum(2)
    target = (-squares / (2 * 5**2)).softmax(1) if soft else squares.argmin(1)
    torch.testing.assert_close(bins(outputs, truth), F.cross_entropy(outputs, target, reduction="none"))


def test_rare_colours_weigh_more_and_the_mean_weight_is_one():
    bins, truth = (
        Bins(torch.tensor([[0.0], [1.0]]), rebalance=0.5),
        torch.tensor([0.0, 0, 0, 1]).view(1, 1, 1, 4),
    )
    weights = bins(torch.zeros(1, 2, 1, 4), truth).flatten() / torch.tensor(2.0).log()
    expected = 1 / (0.5 * torch.tensor([0.75, 0.75, 0.75, 0.25]) + 0.5 / 2)
    torch.testing.assert_close(weights, expected / expected.mean(), rtol=0, atol=2e-3)
    counts = bins.counts.clone()
    bins.eval()(torch.zeros(1, 2, 1, 4), truth)
    assert torch.equal(bins.counts, counts)


def test_the_estimate_undoes_the_rebalancing():
    bins, logits = (
        Bins(torch.tensor([[0.0], [1.0]]), rebalance=0.5),
        torch.zeros(1, 2, 1, 1, requires_grad=True),
    )
    truth = torch.tensor([0.0, 0, 0, 1]).view(1, 1, 1, 4)
    for _ in range(30):
        (gradient,) = torch.autograd.grad(bins(logits.expand(1, 2, 1, 4), truth).mean(), logits)
        logits = logits - gradient
    assert bins.estimate(logits).item() == pytest.approx(0.25, abs=1e-3)
    assert logits.softmax(1)[0, 1].item() > 0.35


def test_colour_and_depth_get_the_same_crop_and_flip():
    method = small.build("split-brain", channels="rgbd")
    rgb, hha, valid = method.views(depth_batch(), seeded())
    torch.testing.assert_close(rgb, method.view(depth_batch()[0][:, :3], seeded()))
    mean, std = torch.tensor([method.view.mean, method.view.std])[..., None, None]
    torch.testing.assert_close(rgb * std + mean, hha)
    torch.testing.assert_close(valid, torch.ones(8, 1, 16, 16))


def test_missing_depth_is_excluded_from_the_target_and_the_loss():
    method, pixels = small.build("split-brain", channels="rgbd"), torch.full((8, 6, 16, 16), 204).byte()
    pixels[:, 3:, :9] = 0
    truth, valid = method.truth(method.channels(*method.views((pixels,), seeded())), "hha")
    assert (valid == 0).any()
    assert ((valid > 0.1) & (valid < 0.9)).any()
    assert (truth.movedim(1, -1)[valid > 1e-3] - 0.6).abs().max() < 1e-3
    pixels[:, 3:] = 0
    assert method(*method.views((pixels,), seeded())).isfinite()
    assert method.metrics()["hha_error"] == 0


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("colorization", {"loss": "l1"}, "loss must be one of"),
        ("colorization", {"rebalance": 1}, "rebalance must be from 0 to below 1"),
        ("colorization", {"output_size": 64}, "output_size must be at most image_size, 32"),
        ("split-brain", {"encoder": "vit_32px"}, "must be a convnet"),
        ("split-brain", {"channels": "hha"}, "channels must be one of"),
        ("split-brain", {"field_of_view": 180}, "field_of_view must be between"),
    ],
)
def test_an_invalid_setting_raises(name, options, message):
    with pytest.raises(ValueError, match=message):
        settings_for(name, **options).build()
