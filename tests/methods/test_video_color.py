import json
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.methods import small
from tests.support.pans import write_video
from tilefuse.cli import main
from tilefuse.encoders import load_encoder
from tilefuse.methods import VideoColor
from tilefuse.methods.palette import Palette

FOUR = torch.tensor([[-40.0, 0], [0, 40], [10, -30], [40, 10]])


class Directions(nn.Module):
    def forward(self, grey):
        return torch.cat([grey.cos(), grey.sin()], dim=1)


def test_the_palette_finds_the_clusters_once_and_keeps_them():
    colors = FOUR.repeat(50, 1) + torch.randn(200, 2, generator=torch.Generator().manual_seed(0))
    palette, loaded = Palette(4), Palette(4)
    classes = palette(colors)
    torch.testing.assert_close(classes @ palette.centers, FOUR.repeat(50, 1), atol=0.5, rtol=0)
    loaded.load_state_dict(palette.state_dict())
    loaded(-colors)
    assert torch.equal(loaded.centers, palette.centers)


def test_bins_give_the_cross_entropy_of_the_copied_classes():
    grey = torch.tensor([0.0, 30, 60, 90, 35, 85, 5, 55]).view(1, 2, 1, 2, 2)
    classes = torch.tensor([0, 1, 2, 3, 1, 3, 0, 2])
    colors = FOUR[classes].view(1, 2, 2, 2, 2).movedim(-1, 2)
    method = VideoColor(Directions(), 2, embedding_width=None, temperature=0.1, bins=4)
    angles = grey.view(2, 4) / 50
    expected = F.cross_entropy((angles[1, :, None] - angles[0]).cos() / 0.1, classes[4:])
    assert method(grey, colors).item() == pytest.approx(expected.item(), abs=3e-4)  # _MIN_PROBABILITY


@pytest.mark.parametrize("bins", [None, 4])
def test_the_target_frames_colours_do_not_leak_into_the_prediction(bins):
    method, seen = small.build("video-color", bins=bins), []
    pixels = torch.cat([small.batch(0)[0], small.batch(1)[0]], dim=1)
    grey, colors = method.views((pixels,), torch.Generator().manual_seed(0))
    copy = method._copy_from_references
    method._copy_from_references = lambda *arguments: seen.append(copy(*arguments)) or seen[-1]
    first, second = method(grey, colors), method(grey, torch.stack([colors[:, 0], -colors[:, 1]], dim=1))
    assert torch.equal(*seen)
    assert first != second


@pytest.mark.parametrize("bins", [None, 16])
def test_grey_footage_gets_a_warning(bins):
    method = small.build("video-color", bins=bins)
    for pixels, warned in (
        (small.batch()[0][:, :1].repeat(1, 6, 1, 1), True),
        (small.batch()[0].repeat(1, 2, 1, 1), False),
    ):
        assert method(*method.views((pixels,), torch.Generator())).isfinite()
        assert (method.warning() is not None) == warned


def test_the_command_trains_on_a_video_file(tmp_path, capsys):
    video, run = write_video(tmp_path / "pan.mkv", 5), tmp_path / "run"
    options = ["--steps", "2", "--image-size", "32", "--set", "references=2", "--workers", "0"]
    assert main(["train", "video-color", "--data", str(video), "--out", str(run), *options]) == 0
    assert f"Next: tilefuse track --encoder {run} " in capsys.readouterr().out
    assert json.loads((run / "run.json").read_text())["result"]["pictures"] == ["colors.png"]
    assert load_encoder(run).forward_features(torch.zeros(1, 3, 40, 64)).shape == (1, 64, 5, 8)


def test_a_pickle_with_the_former_class_name_loads():
    method = small.build("video-color")
    stored = pickle.dumps(method, protocol=2)  # this protocol stores names as plain text
    assert b"\nClipVideoColor\n" in stored
    assert type(pickle.loads(stored.replace(b"\nClipVideoColor\n", b"\n_OnExcerpts\n"))) is type(method)
