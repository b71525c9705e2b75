import pytest
import torch

from tilefuse.views.color import lab_to_rgb, rgb_to_lab


@pytest.mark.parametrize(
    ("rgb", "lab"),
    [
        ((0, 0, 0), (0, 0, 0)),
        ((1, 1, 1), (100, 0, 0)),
        ((0.5, 0.5, 0.5), (53.39, 0, 0)),
        ((1, 0, 0), (53.24, 80.09, 67.20)),
        ((0, 1, 0), (87.73, -86.18, 83.18)),
        ((0, 0, 1), (32.30, 79.19, -107.86)),
    ],
)
def test_known_colours(rgb, lab):
    pixel = torch.tensor(rgb, dtype=torch.float32).view(3, 1, 1)
    assert rgb_to_lab(pixel).flatten().tolist() == pytest.approx(lab, abs=0.01)


def test_lab_to_rgb_inverts_rgb_to_lab():
    rgb = torch.rand(2, 4, 3, 5, 7, generator=torch.Generator(), dtype=torch.float64) ** 3
    torch.testing.assert_close(lab_to_rgb(rgb_to_lab(rgb)), rgb)


def test_uint8_and_channels_last_shapes_raise():
    with pytest.raises(TypeError, match="uint8"):
        rgb_to_lab(torch.zeros(3, 2, 2, dtype=torch.uint8))
    with pytest.raises(ValueError, match=r"\(\.\.\., 3, H, W\)"):
        rgb_to_lab(torch.zeros(2, 2, 3))
