import json

import numpy as np
import pytest
import torch
from PIL import Image

from tests.tracking.clips import indexed, squares, texture, write_squares
from tilefuse.encoders import create_encoder, save_encoder

START = "track --encoder run --frames frames --out out"
MASK = "--mask truth/f8.png"


@pytest.fixture(autouse=True)
def _clip_and_run(tmp_path):
    write_squares(tmp_path, 4)
    (tmp_path / "points.csv").write_text("frame,x,y\n0,10,10\n0,50,40\n1,12,10\n1,50,38\n")
    torch.manual_seed(3)
    save_encoder(create_encoder("resnet_32px", 32, channels=(8, 8, 8, 8)), tmp_path / "run/encoder")
    (tmp_path / "run/run.json").write_text('{"seed": 3}')


def test_the_table_and_the_json_give_each_score_beside_the_baselines(command, tmp_path):
    line = f"{START} {MASK} --keypoints points.csv --truth truth --truth points.csv --untrained --layer 2"
    status, output, errors = command(f"{line} --json")
    result = json.loads(output)
    assert (status, errors, result["frames"], result["objects"]) == (0, "", 4, [3, 7])
    # The run has its initial weights, so only BatchNorm calibration separates it from the baseline.
    assert result["J"] != result["untrained"]["J"]
    written = sorted(x.name for x in (tmp_path / "out").glob("[!.]*"))
    assert written == ["f10.png", "f11.png", "f8.png", "f9.png", "keypoints.csv", "overlay.mp4"]
    text = " ".join(command(line)[1].split())
    for name, x in {"tracked": result, "encoder": result["untrained"], "frame": result["copy"]}.items():
        assert f"{name} {x['J']:.1f} {x['F']:.1f} {(x['J'] + x['F']) / 2:.1f} {x['PCK']['0.1']:.1f}" in text
    assert "Tracked 2 objects and 2 keypoints through 4 frames, on 24×32 cells of layer 2." in text


def test_without_ground_truth_it_prints_a_one_line_summary(command, tmp_path):
    status, output, _ = command(f"{START} {MASK} --no-overlay --size 48")
    assert (status, output.count("\n"), (tmp_path / "out/overlay.mp4").exists()) == (0, 1, False)


def test_the_first_frame_is_saved_to_paint_on_and_never_replaced(command, tmp_path):
    frames = [texture((shift, 0)) for shift in (0, 2)]
    (tmp_path / "pan").mkdir()
    for row, frame in enumerate(frames):
        frame.save(f"pan/{row}.png")
    line = "track --frames pan --first-frame first.png"
    assert command(line)[0] == 0
    first = Image.open("first.png")
    assert np.array_equal(first, frames[0])
    first.paste("red", (8, 16, 40, 48))
    first.save("first.png")
    assert "cannot write first.png: File exists" in command(line)[2]
    assert "needs --encoder" in command("track --frames pan --mask first.png --out out")[2]
    assert command(f"{START} --frames pan --mask first.png --size 32 --no-overlay")[0] == 0
    assert Image.open("out/0.png").getbbox() == (8, 16, 40, 48)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "give --mask, --keypoints or both"),
        ("--mask odd/f9.png", "has the size 30×20, but the frames of frames are 65×49"),
        ("--first-frame first.jpg", "must end in .png"),
        (f"{MASK} --first-frame first.png", "tracks nothing"),
        ("--mask blank.png", "shows no object"),
        ("--mask absent.png", "cannot read absent.png"),
        (f"{MASK} --frames run", "run holds no frames"),
        (f"{MASK} --frames absent.mp4", "neither a folder of frames nor a video"),
        (f"{MASK} --frames odd", "differ in size: f9.png is 30×20"),
        (f"{MASK} --out truth/../frames", "the folder of the frames"),
        (f"{MASK} --truth truth --out truth", "the folder of the truth"),
        (f"{MASK} --out truth", "f10.png was not written by track"),
        (f"{MASK} --out blank.png", "not a folder"),
        (f"{MASK} --out blank.png/out", "Not a directory"),
        (f"{MASK} --truth odd", "f9.png has the size 30×20"),
        (f"{MASK} --truth points.csv", "must be a folder"),
        (f"{MASK} --untrained", "needs the truth"),
        (f"{MASK} --temperature 0", "temperature must be positive"),
        (f"{MASK} --layer 9", "layer must be from 1 to 3"),
        (f"{MASK} --encoder run/typo", "neither a folder nor"),
        ("--keypoints far.csv", "at (100, 5), outside frames of 65×49"),
        ("--keypoints normalised.csv", "give them in pixels"),
        ("--keypoints late.csv", "counted from 0"),
    ],
)
def test_a_usage_error_is_one_line_and_writes_nothing(command, tmp_path, options, message):
    (tmp_path / "odd").mkdir()
    indexed(squares(0)[1]).save(tmp_path / "odd/f8.png")
    indexed(np.eye(20, 30)).save(tmp_path / "odd/f9.png")
    Image.new("L", (65, 49)).save(tmp_path / "blank.png")
    for name, row in {"far": "0,100,5", "normalised": "0,0.5,0.2", "late": "1,5,5"}.items():
        (tmp_path / f"{name}.csv").write_text(f"frame,x,y\n{row}\n")
    before = sorted(tmp_path.rglob("*"))
    status, output, errors = command(f"{START} {options}")
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert message in errors
    assert sorted(tmp_path.rglob("*")) == before
