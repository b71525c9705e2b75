import numpy as np
import pytest
import torch
from PIL import Image

from tilefuse.data import open_data, ordered_batches
from tilefuse.data.rgbd import open_rgbd
from tilefuse.encoders import load_encoder
from tilefuse.evaluation import features
from tilefuse.hha import encode_hha
from tilefuse.training import pretrain

STEPS = np.linspace(250, 100, 24).astype(np.uint8)[:, None].repeat(32, axis=1)  # in units of 2 cm
STEPS[4:8, 4:8] = 0
MILLIMETRES = 20 * STEPS.astype(np.uint16)
RGB = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path)


def pair(folder, name="a", depth=MILLIMETRES, suffix="png"):
    save(folder / "rgb" / f"{name}.jpg", RGB)
    save(folder / "depth" / f"{name}.{suffix}", depth)


def opened(source):
    return open_rgbd(source, field_of_view=70, farthest=5.1)


def read(images, side=24):
    return next(ordered_batches(images, 8, side=side, workers=0))


@pytest.mark.parametrize(
    ("depth", "suffix"),
    [
        (MILLIMETRES, "png"),
        (MILLIMETRES, "pgm"),
        (MILLIMETRES, "tif"),
        (np.where(MILLIMETRES, MILLIMETRES, 65535), "png"),
        (STEPS, "png"),
        (Image.fromarray(STEPS).convert("RGBA"), "png"),
        (Image.fromarray(STEPS).convert("P"), "png"),
    ],
)
def test_common_depth_formats_are_read(depth, suffix, tmp_path):
    pair(tmp_path, depth=depth, suffix=suffix)
    pixels, sizes, _ = read(opened(tmp_path))
    columns = ((np.arange(24) + 0.5) * 32 / 24).astype(int)
    expected = encode_hha(MILLIMETRES[:, columns] / 1000, 70, aspect=32 / 24)
    assert np.abs(pixels[0, 3:].movedim(0, -1).numpy().astype(int) - expected).max() <= 1
    assert (pixels.shape, sizes.tolist()) == ((1, 6, 24, 24), [[24, 32]])


@pytest.mark.parametrize(
    ("depth", "suffix", "words"),
    [
        (RGB, "png", "in colour"),
        (MILLIMETRES.astype(np.float32), "tif", "floats, whose unit is unknown"),
        (MILLIMETRES.T.copy(), "png", "24×32, which is not the shape of 32×24"),
        (0 * STEPS, "png", "all holes"),
        (None, "png", "not an image"),
    ],
)
def test_invalid_depth_is_reported_and_skipped(depth, suffix, words, tmp_path):
    pair(tmp_path)
    pair(tmp_path, "b", STEPS if depth is None else depth, suffix)
    if depth is None:
        (tmp_path / "depth" / "b.png").write_text("text")
    images = opened(tmp_path)
    assert read(images)[2].tolist() == [0]
    (reason,) = images.unreadable.values()
    assert f"b.{suffix}" in reason
    assert words in reason


def test_pairs_are_found_in_any_folder_but_the_test_split(tmp_path, caplog):
    for folder in ("train/kitchen", "train/depth", "test"):
        pair(tmp_path / folder)
    save(tmp_path / "train/kitchen/rgb/lone.png", RGB)
    images = opened(tmp_path)
    names = [images.name(row) for row in range(len(images))]
    assert names == [str(tmp_path / "train" / folder / "rgb/a.jpg") for folder in ("depth", "kitchen")]
    assert "no partner" in caplog.text
    assert "lone.png" in caplog.text


def test_another_depth_changes_the_fingerprint(tmp_path):
    pair(tmp_path)
    before = opened(tmp_path).fingerprint()
    pair(tmp_path, depth=RGB[..., 0])
    assert opened(tmp_path).fingerprint() != before


def test_a_source_without_valid_pairs_is_refused(tmp_path):
    for source, words in ((tmp_path, "no RGB-D pairs"), (tmp_path / "no", "cannot read"), (RGB, "be a path")):
        with pytest.raises(ValueError, match=words):
            opened(source)
    pair(tmp_path)
    pair(tmp_path, suffix="tif")
    with pytest.raises(ValueError, match=r"a\.png and .*a\.tif have one name"):
        opened(tmp_path)


def test_a_run_exports_an_rgb_encoder_that_keeps_its_depth_branch(tmp_path, monkeypatch):
    monkeypatch.setattr("tilefuse.training.run.PICTURED_IMAGES", 1)
    for name in "abc":
        pair(tmp_path / "data", name)
    settings = {"channels": "rgbd", "image_size": 16}
    run = pretrain("split-brain", tmp_path / "data", tmp_path / "run", settings=settings, steps=2, quiet=True)
    assert [path.name for path in run.pictures] == ["predictions.png"]
    encoder = load_encoder(tmp_path / "run")
    assert features(encoder, open_data(tmp_path / "data/rgb").train)[0].shape == (3, encoder.num_features)
    assert encoder.branches["hha"](torch.zeros(1, 3, 16, 16)).shape == (1, encoder.num_features)
    assert encoder.branches["hha"].bn1.num_batches_tracked == 2
