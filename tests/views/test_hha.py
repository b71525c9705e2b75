import math

import numpy as np
import pytest
from scipy.ndimage import maximum_filter, minimum_filter
from scipy.spatial.transform import Rotation

from tilefuse.hha import encode_hha

# A room around the camera, with y down. Each surface is (axis, coordinate on it, normal's angle to up).
SURFACES = [(1, 1.2, 0), (1, -1.2, 180), (2, 4.0, 90), (0, -2.0, 90), (0, 2.5, 90)]


def room(pitch, roll, field_of_view=80, shape=(96, 128), aspect=4 / 3):
    """Returns the depth, the true HHA, and a mask of the pixels away from edges."""
    half = math.tan(math.radians(field_of_view / 2))
    rows, columns = (
        (index + 0.5) / side * 2 - 1 for index, side in zip(np.indices(shape), shape, strict=True)
    )
    rays = np.stack([half * columns, half / aspect * rows, np.ones(shape)], axis=-1)
    rays = rays @ Rotation.from_euler("zxy", [roll, pitch, 15], degrees=True).as_matrix().T
    hits = np.stack([coordinate / rays[..., axis] for axis, coordinate, _ in SURFACES])
    hits[hits < 0] = np.inf
    depth, surface = hits.min(0), hits.argmin(0)
    angles = np.array([angle for *_, angle in SURFACES])[surface]
    truth = np.stack([310 / depth, 100 * (1.2 - depth * rays[..., 1]), 38 + angles], axis=-1).clip(0, 255)
    return depth, truth, maximum_filter(surface, 5) == minimum_filter(surface, 5)


@pytest.mark.parametrize(("pitch", "roll", "field_of_view"), [(0, 0, 80), (-25, 10, 63), (8, -20, 90)])
def test_a_tilted_camera_finds_the_rooms_true_heights_and_angles(pitch, roll, field_of_view):
    depth, truth, flat = room(pitch, roll, field_of_view)
    assert np.abs(encode_hha(depth, field_of_view) - truth)[flat].max() < 2


def test_aspect_corrects_for_a_resized_depth_map():
    depth, truth, flat = room(-20, 10, shape=(96, 96))
    assert np.abs(encode_hha(depth, 80, aspect=4 / 3) - truth)[flat].max() < 2
    assert np.abs(encode_hha(depth, 80) - truth)[flat].max() > 5


@pytest.mark.parametrize("hole", [0, np.nan, np.inf])
def test_missing_depth_gives_zero_and_does_not_affect_its_neighbours(hole):
    depth, truth, flat = room(-20, 10)
    holes = np.random.default_rng(0).random(depth.shape) < 0.2
    holes[30:50, 40:70] = True
    found = encode_hha(np.where(holes, hole, depth), 80)
    assert not found[holes].any()
    assert found[~holes, 0].all()
    assert np.abs(found - truth)[flat & ~holes].max() < 2


def test_a_wrong_scale_keeps_the_angles_and_scales_the_rest():
    depth, truth, flat = room(-20, 10)
    expected = (truth * [1 / 0.8, 0.8, 1]).clip(0, 255)
    assert np.abs(encode_hha(0.8 * depth, 80) - expected)[flat].max() < 2


def test_eight_bits_of_depth_give_nearly_the_same_angles():
    depth, truth, flat = room(-20, 10)
    step = depth.max() / 255
    assert np.abs(encode_hha(step * np.rint(depth / step), 80) - truth)[flat, 2].mean() < 2


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (20, 30)])
def test_one_wall_straight_ahead_is_upright(shape):
    found = encode_hha(np.full(shape, 2.0), 60)
    assert (found[..., [0, 2]] == [155, 128]).all()


def test_millimetres_are_refused():
    with pytest.raises(ValueError, match="in metres; got uint16"):
        encode_hha(np.ones((4, 4), np.uint16), 60)
