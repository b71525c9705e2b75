import numpy as np
import pytest

from tests.tracking.clips import Colors, Patches, squares, texture
from tilefuse.tracking import Tracker
from tilefuse.tracking.scores import region_similarity

POINTS = np.array([[x, y] for x in (25.0, 42.3, 61.7) for y in (22.6, 39.1)])


@pytest.mark.parametrize("context", [0, 2])
def test_each_object_is_followed(context):
    frame, mask = squares(0)
    tracker = Tracker(Colors(), frame, mask=mask, context=context)
    for row in range(1, 9):
        frame, mask = squares(row)
        found = tracker.step(frame)
        assert min(region_similarity(found.mask == x, mask == x) for x in (0, 3, 7)) > 0.75
    assert (found.keypoints, found.mask.dtype) == (None, np.uint8)


def test_the_latest_frames_carry_an_object_past_the_radius():
    def last(context):
        frame, mask = squares(0)
        tracker = Tracker(Colors(), frame, mask=mask, radius=2, context=context)
        return [tracker.step(squares(row)[0]).mask for row in range(1, 11)][-1]

    true = squares(10)[1] == 3
    assert region_similarity(last(0) == 3, true) < 0.2 < 0.7 < region_similarity(last(2) == 3, true)


@pytest.mark.parametrize("speed", [0, 0.25, 1])
def test_keypoints_are_finer_than_the_cells_and_do_not_stick_to_them(speed):
    tracker = Tracker(Patches(), texture((0, 0)), keypoints=POINTS, size=64)  # cells of 4 pixels
    shifts = speed * np.arange(1, 13)[:, None] * np.array([1, -0.5])
    errors = [tracker.step(texture(shift)).keypoints - POINTS - shift for shift in shifts]
    assert np.linalg.norm(errors, axis=-1).mean() < 1  # the nearest cell's centre is 1.5 away on average


def test_a_mask_and_keypoints_do_not_disturb_each_other():
    frame, mask = squares(0)
    labels = {"mask": mask, "keypoints": POINTS[:2]}
    both, *alone = (
        Tracker(Patches(), frame, **x).step(squares(1)[0])
        for x in (labels, *({k: labels[k]} for k in labels))
    )
    assert np.array_equal(both.mask, alone[0].mask)
    np.testing.assert_allclose(both.keypoints, alone[1].keypoints, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "nothing to track"),
        ({"mask": np.zeros((65, 49), int)}, r"frame's shape \(49, 65\)"),
        ({"mask": np.full((49, 65), 256)}, "from 0 to 255"),
        ({"keypoints": [1, 2]}, r"shape \(K, 2\)"),
        ({"keypoints": POINTS, "layer": 3}, "from 1 to 2, whose strides are 2, 4"),
        ({"keypoints": POINTS, "size": 10**5}, "smaller size"),
        ({"keypoints": POINTS, "context": 10**9}, "smaller context"),
    ],
)
def test_a_bad_argument_is_reported(arguments, message):
    with pytest.raises(ValueError, match=message):
        Tracker(Colors(), squares(0)[0], **arguments)
