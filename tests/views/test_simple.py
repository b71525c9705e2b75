import pytest
import torch

from tilefuse.views import Tone, Warp, compose


def test_the_default_bounds_are_the_identity():
    images = torch.rand(2, 3, 5, 8, generator=torch.Generator())
    torch.testing.assert_close(compose(Warp(), Tone())(images, torch.Generator()), images)


@pytest.mark.parametrize(
    "augment",
    [
        Warp(shift=1),
        Warp(degrees=20),
        Warp(zoom=1.3),
        Warp(shear=0.3),
        Tone(contrast=1.5),
        Tone(brightness=0.2),
        Tone(noise=0.1),
    ],
    ids=repr,
)
def test_parameters_differ_per_sample_and_are_reproducible(augment):
    images = torch.rand(1, 1, 6, 6, generator=torch.Generator()).expand(8, -1, -1, -1)
    views = augment(images, torch.Generator().manual_seed(1))
    assert len(views.unique(dim=0)) == 8
    assert torch.equal(views, augment(images, torch.Generator().manual_seed(1)))


def test_shift_and_rotation_are_rigid_and_span_their_bounds_on_a_non_square_image():
    points = Warp(shift=2, degrees=30).points(500, (3, 7), torch.Generator())
    across, down = points[:, 1, 4] - points[:, 1, 3], points[:, 2, 3] - points[:, 1, 3]
    torch.testing.assert_close(across.norm(dim=1), torch.ones(500))
    torch.testing.assert_close(down, across.flip(1) * torch.tensor([-1, 1]))
    assert 29 < across[:, 1].asin().rad2deg().abs().max() < 30.001
    assert 1.9 < points[:, 1, 3].abs().max() <= 2


def test_compose_makes_the_copies_and_scales_uint8_once():
    pixels = torch.randint(256, (2, 1, 4, 5), dtype=torch.uint8, generator=torch.Generator())
    views = compose(Warp(), Tone())(pixels, torch.Generator(), None, 3)
    torch.testing.assert_close(views, torch.cat([pixels / 255] * 3))


@pytest.mark.parametrize(
    ("kind", "name", "value"), [(Warp, "zoom", 0), (Tone, "contrast", 0), (Warp, "shift", torch.nan)]
)
def test_an_invalid_bound_raises(kind, name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        kind(**{name: value})
