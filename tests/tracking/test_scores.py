import numpy as np
import pytest
from scipy import ndimage

from tilefuse.tracking.scores import boundary_accuracy, keypoint_errors, region_similarity


def box(left, right, top=20, bottom=60):
    mask = np.zeros((150, 200), bool)  # a diagonal of 250, so outlines may be 2 pixels apart
    mask[top:bottom, left:right] = True
    return mask


def test_known_values():
    assert region_similarity(box(20, 60), box(40, 80)) == 1 / 3
    assert boundary_accuracy(box(20, 60), box(22, 62)) == 1
    assert boundary_accuracy(box(20, 60), box(120, 160)) == 0
    # The frame's edge is not a boundary, so each of these masks has one boundary line.
    assert boundary_accuracy(box(0, 60, 0, 150), box(0, 62, 0, 150)) == 1
    assert boundary_accuracy(box(0, 60, 0, 150), box(0, 63, 0, 150)) == 0
    assert boundary_accuracy(box(0, 60, 0, 150), box(30, 60, 0, 150)) == pytest.approx(2 / 3)


@pytest.mark.parametrize("score", [region_similarity, boundary_accuracy])
def test_an_absent_object_is_right_only_if_both_lack_it(score):
    empty, full = box(0, 0), box(20, 60)
    assert (score(empty, empty), score(empty, full), score(full, empty)) == (1, 0, 0)


def test_f_equals_matching_by_a_dilated_outline():
    def outline(mask):
        edge = np.zeros_like(mask)
        for y, x in np.ndindex(mask.shape):
            edge[y, x] = (mask[y : y + 2, x : x + 2] != mask[y, x]).any()
        return edge

    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(2, 60, 130)), (0, 4, 4))
    found, true = noise[0] > 0, noise[0] + noise[1] > 0
    disk = np.hypot(*np.mgrid[-2:3, -2:3]) <= 2
    ours, theirs = outline(found), outline(true)
    precision, recall = (
        ndimage.binary_dilation(b, disk)[a].mean() for a, b in ((ours, theirs), (theirs, ours))
    )
    assert 0.3 < precision < 0.9
    assert boundary_accuracy(found, true) == pytest.approx(2 / (1 / precision + 1 / recall))


def test_a_keypoints_error_is_in_body_sizes():
    true = np.array([[0, 0], [30, 40], [np.nan, np.nan]])  # 0.6 of a diagonal of 50
    np.testing.assert_allclose(keypoint_errors(true + np.array([0, 3]), true), [0.1, 0.1, np.nan])
    assert np.isnan(keypoint_errors(true[:1], true[:1])).all()
