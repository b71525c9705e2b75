import torch
import torch.nn.functional as F

from tilefuse.views.tiles import crop_tiles, drop_colors, pixelate, standardize_tiles


def seeded():
    return torch.Generator().manual_seed(0)


def test_crop_tiles_matches_slicing():
    images, corners = torch.randn(2, 3, 9, 12), torch.randint(6, (2, 5, 3, 2), generator=seeded())
    tiles = crop_tiles(images, corners, 4)
    for index in torch.ones(2, 5, 3).nonzero().tolist():
        top, left = corners[tuple(index)]
        assert torch.equal(tiles[tuple(index)], images[index[0], index[2], top : top + 4, left : left + 4])


def test_standardize_tiles_is_invariant_to_colour_and_contrast():
    tiles = torch.randn(2, 4, 3, 8, 8, generator=seeded())
    changed = 3 * tiles + torch.randn(2, 4, 3, 1, 1)
    torch.testing.assert_close(standardize_tiles(changed), standardize_tiles(tiles), rtol=0, atol=0.01)
    assert standardize_tiles(torch.ones(1, 1, 3, 8, 8)).eq(0).all()


def test_drop_colors_keeps_one_channel_with_the_given_probability():
    tiles = torch.randn(100, 4, 3, 4, 4, generator=seeded())
    kept = (drop_colors(tiles, 0.75, seeded()) == tiles).all(4).all(3).flatten(0, 1)
    assert kept.sum(1).unique().tolist() == [1, 3]
    assert all(70 < count < 130 for count in [*kept[kept.sum(1) == 1].sum(0), kept.all(1).sum()])


def test_pixelate_matches_downsampling_then_upsampling():
    tiles = torch.randn(1, 40, 3, 8, 8, generator=seeded())
    small = (F.interpolate(tiles[0], side, mode="bilinear", antialias=True) for side in range(1, 9))
    candidates = torch.stack([F.interpolate(x, 8, mode="bilinear") for x in small])
    errors, sides = (pixelate(tiles, 1, seeded()) - candidates).abs().amax((2, 3, 4)).min(0)
    assert errors.max() < 1e-5
    assert len(sides.unique()) > 4
    assert torch.equal(pixelate(tiles, 0, seeded()), tiles)
