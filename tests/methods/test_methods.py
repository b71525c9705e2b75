"""The methods constructed directly around small encoders, as the demo does."""

import itertools

import pytest
import torch
from torch import nn

import tilefuse
from tilefuse.encoders import convnet, create_encoder
from tilefuse.methods import DREG, MAE, SimCLR, VideoColor
from tilefuse.training import Recipe, train
from tilefuse.views import Tone, Warp, compose


def simclr():
    encoder = nn.Sequential(convnet(1, [4], [2]), nn.Flatten())
    augment = compose(Warp(shift=0.3), Tone(noise=0.05))
    return SimCLR(encoder, 36, augment, projection_width=9), (torch.rand(13, 1, 6, 6),)


def mae():
    encoder = create_encoder("vit_32px", 6, patch_size=2, embed_dim=16, depth=1)
    return MAE(encoder, decoder_width=8, decoder_depth=1, decoder_heads=2, mask_ratio=0.5), (
        torch.rand(5, 3, 6, 6),
    )


def video_color():
    first = torch.rand(3, 3, 8, 10)
    clips = torch.stack([first.roll(shift, -1) for shift in (0, 2, 1)], dim=1)
    return VideoColor(convnet(1, [8], [2]), 8, embedding_width=7, temperature=0.2), (clips,)


def dreg():
    rows = torch.randn(21, 5)
    return DREG(tilefuse.nn.ChainzRule(5, [9, 7], 2), strength=0.05), (rows, (rows[:, 0] > 0).long())


def loss_curve(build, device):
    torch.manual_seed(0)
    method, batch = build()
    batches = itertools.repeat(tuple(tensor.to(device) for tensor in batch))
    return list(train(method.to(device), batches, Recipe(8, 1e-2), torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("build", [simclr, mae, video_color, dreg])
def test_the_loss_decreases_and_matches_the_reference_backend(build, device):
    fused = loss_curve(build, device)
    with tilefuse.backend("reference"):
        expected = loss_curve(build, device)
    assert fused == pytest.approx(expected, rel=1e-4)
    assert fused[-1] < 0.9 * fused[0]


def test_video_color_copies_from_the_matching_pixel_of_any_reference():
    # Each pixel has a unique grey level, which the encoder maps to a unique unit vector.
    class Directions(nn.Module):
        def forward(self, grey):
            return torch.cat([grey.cos(), grey.sin()], dim=1)

    method = VideoColor(Directions(), 2, embedding_width=2, temperature=1e-4)
    nn.init.eye_(method.embedding.weight)
    references, colors = torch.linspace(0, 100, 12).view(1, 2, 1, 2, 3), torch.randn(1, 2, 2, 2, 3)

    def shuffle(frames):
        return torch.cat([frames[:, 1, :, :1], frames[:, 0, :, 1:]], dim=2).flip(-1)

    grey = torch.cat([references, shuffle(references)[:, None]], dim=1)
    torch.testing.assert_close(method.predict(grey, colors), shuffle(colors))


def test_video_color_needs_two_frames():
    method, (clips,) = video_color()
    with pytest.raises(ValueError, match="reference frame"):
        method(*method.views((clips[:, :1],), torch.Generator()))


def test_dreg_adds_the_weighted_norms_to_cross_entropy():
    method, (rows, labels) = dreg()
    penalty = method.network.with_norms(rows)[1].sum(1).mean()
    plain = DREG(method.network, strength=0)(rows, labels)
    torch.testing.assert_close(method(rows, labels), plain + 0.05 * penalty)
    with pytest.raises(ValueError, match="strength"):
        DREG(method.network, strength=-1)
