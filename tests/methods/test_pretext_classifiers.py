"""The classification pretext tasks: context prediction, jigsaw and rotation."""

import itertools

import numpy as np
import pytest
import torch
from PIL import Image

from tests.methods import small
from tilefuse.data import training_batches
from tilefuse.methods import settings_for
from tilefuse.methods.context import DIRECTIONS, Context
from tilefuse.methods.jigsaw import Jigsaw, distant_permutations
from tilefuse.views import View


def seeded():
    return torch.Generator().manual_seed(0)


def identity_view(size):
    return View(size, scale=(1, 1), ratio=(1, 1), flip=0, mean=(0, 0, 0), std=(1 / size,) * 3)


def coordinates(size, count):
    """Images whose channels, after `identity_view`, are each pixel's row, column and row again."""
    rows, columns = torch.meshgrid(torch.arange(size), torch.arange(size), indexing="ij")
    return (torch.stack([rows, columns, rows]).expand(count, -1, -1, -1) / size,)


def test_class_k_is_k_times_90_degrees_anticlockwise():
    rotated, labels = small.build("rotation").views(small.batch(), seeded())
    assert labels.tolist() == [[0, 1, 2, 3]] * 8
    for turn in range(3):  # the right edge becomes the top
        assert torch.equal(rotated[:, turn + 1], rotated[:, turn].mT.flip(2))


@pytest.mark.parametrize(("size", "count"), [(254, 2), (448, 3)])
def test_a_neighbour_lies_in_its_direction_at_the_papers_gap_and_jitter(size, count):
    plain = {"color_drop": 0, "pixelation": 0, "standardize": False, "hidden_width": 2}
    patches, pairs, labels = Context(None, 2, identity_view(size), **plain).views(
        coordinates(size, 16), seeded()
    )
    assert patches.shape == (16, count**2, 3, 96, 96)
    corners = patches[:, :, :2, 0, 0].round()[torch.arange(16)[:, None, None], pairs]
    jitter = corners[:, :, 1] - corners[:, :, 0] - (96 + 48) * torch.tensor(DIRECTIONS)[labels]
    assert 12 <= jitter.abs().max() <= 14
    assert pairs.unique().tolist() == list(range(count**2))


def test_a_pairs_logits_come_from_its_own_two_patches():
    method = small.build("context").eval()
    patches, pairs, _ = method.views(small.batch(), seeded())
    features = method.encoder(patches[3, pairs[3, 5]])
    torch.testing.assert_close(method.logits(patches, pairs)[3, 5], method.head(features.view(1, -1))[0])


def test_color_drop_and_standardize_are_applied_to_the_patches():
    method = small.build("context", color_drop=1, pixelation=0.33, standardize=True)
    noise = torch.rand(8, 3, 16, 16, generator=seeded())
    patches = method.views((noise,), seeded())[0]
    assert patches.mean((3, 4)).abs().max() < 1e-4
    stds = patches.std((3, 4)).sort(2).values
    assert (stds[..., 1] <= stds[..., 2] / 30).all()


def test_each_tile_is_from_the_cell_that_its_class_names():
    method = Jigsaw(
        None, 2, identity_view(225), permutations=20, standardize=False, tile_width=2, hidden_width=2
    )
    tiles, labels = method.views(coordinates(225, 32), seeded())
    assert tiles.shape == (32, 9, 3, 64, 64)
    first, last = tiles[..., 0, 0].round().long(), tiles[..., -1, -1].round().long()
    for corner in (first, last):
        assert torch.equal(3 * (corner[..., 0] // 75) + corner[..., 1] // 75, method.permutations[labels])
    assert (first % 75).unique().tolist() == list(range(12))
    assert (first[..., 0] - first[..., 2]).unique().tolist() == [-2, -1, 0, 1, 2]  # the channels' jitter


@pytest.mark.parametrize(("count", "min_distance"), [(5, 9), (100, 6), (1000, 4)])
def test_the_permutations_are_far_apart_and_balanced_over_positions(count, min_distance):
    permutations = distant_permutations(count)
    assert permutations.sort(1).values.tolist() == [list(range(9))] * count
    assert torch.pdist(permutations.float(), p=0).min() >= min_distance
    visits = torch.nn.functional.one_hot(permutations).sum(0)
    assert (visits - count / 9).abs().max() <= 1 + count**0.5 / 3


def test_the_permutations_are_in_the_state_dict():
    first, second = small.build("jigsaw"), small.build("jigsaw")
    first.permutations = first.permutations.flip(0)
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(second.views(small.batch(), seeded()), first.views(small.batch(), seeded()))


def test_accuracy_is_the_percentage_of_correct_predictions():
    method = small.build("rotation")
    method.head[-1].bias.data = torch.tensor([0, 0, 1e3, 0])
    method(torch.randn(2, 4, 3, 16, 16), torch.tensor([[2, 2, 2, 0], [0, 1, 3, 3]]))
    assert method.metrics() == {"accuracy": 37.5}


@pytest.mark.parametrize("name", ["context", "jigsaw", "rotation", "split-brain", "inpainting"])
def test_views_use_only_their_generator(name):
    method = small.build(name, **{"context": {"color_drop": 0.5, "pixelation": 0.5}}.get(name, {}))
    state = torch.get_rng_state()
    views = [method.views(small.batch(), torch.Generator().manual_seed(seed))[0] for seed in (0, 0, 1)]
    assert [torch.equal(a, b) for a, b in itertools.pairwise(views)] == [True, False]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (
            "context",
            {"image_size": 24, "patch_size": 12, "gap": 3, "jitter": 1},
            "image_size must hold two patches .* 29 pixels; got 24",
        ),
        ("context", {"jitter": 2}, "jitter must be at most half of gap"),
        ("context", {"encoder": "vit_32px", "patch_size": 10}, "patch_size is 10.*divisible"),
        ("jigsaw", {"tile_size": 13}, "at most a third of image_size, 12"),
        ("jigsaw", {"permutations": 400_000}, "permutations must be from 2 to 10,000"),
        ("jigsaw", {"batch_size": 1}, "batch_size must be at least 2"),
    ],
)
def test_an_invalid_setting_raises(name, options, message):
    with pytest.raises(ValueError, match=message):
        settings_for(name, **options).build()


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_a_wide_photograph_is_no_blurrier_along_one_axis_for_rotation(tmp_path, suffix):
    noise = np.random.default_rng(0).integers(256, size=(8, 72, 160), dtype=np.uint8)
    for number, pixels in enumerate(noise):
        Image.fromarray(pixels).save(tmp_path / f"{number}.{suffix}", quality=95)
    batch = next(training_batches(settings_for("rotation").open(tmp_path), 8, side=24, seed=0, workers=0))
    views = small.build("rotation", crop_scale=(1, 1)).views(batch, torch.Generator().manual_seed(0))[0][:, 0]
    assert 0.95 < views.diff(dim=2).std() / views.diff(dim=3).std() < 1.05


@pytest.mark.parametrize("name", ["context", "jigsaw"])
def test_patches_that_do_not_suit_the_image_size_get_a_warning(name):
    assert small.build(name).warning() is None
    assert "raise" in small.build(name, image_size=224).warning()
