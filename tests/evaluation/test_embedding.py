import os
import shutil
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import timm
import torch
import transformers
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

from tests.support.sources import small_resnet, transformers_folder
from tests.support.tints import tints, write_folder
from tilefuse.cli import main
from tilefuse.curation import deduplicate
from tilefuse.data import open_data
from tilefuse.encoders import create_encoder, load_encoder, save_encoder
from tilefuse.evaluation import embed, embedding_files, evaluate, features, load_classifier

PIXELS, LABELS = tints(4, seed=0, classes=3)
PIXELS = PIXELS.repeat(2, 1).repeat(2, 2)  # the encoders' size, at which files are not resampled


@pytest.fixture
def photos(tmp_path):
    write_folder(tmp_path / "photos/train", PIXELS[::2], LABELS[::2])
    write_folder(tmp_path / "photos/test", PIXELS[1::2], LABELS[1::2])
    shutil.copy(tmp_path / "photos/train/a/000.png", tmp_path / "photos/=é.png")  # in no split
    return tmp_path / "photos"


def read(path):
    if path.suffix == ".npz":
        return dict(np.load(path))
    return {name: np.array(column) for name, column in pq.read_table(path).to_pydict().items()}


@pytest.mark.parametrize("suffix", [".npz", ".parquet"])
def test_each_row_is_its_names_image_though_some_are_unreadable(photos, suffix, monkeypatch):
    monkeypatch.setattr(embedding_files, "_ROW_GROUP_BYTES", 2000)
    (photos / "test/a/001.png").write_bytes(b"torn")
    (photos / "train/b/002.png").write_bytes(b"")
    encoder = small_resnet().eval()
    written = embed(encoder, photos, photos.with_suffix(suffix), patches=True, batch_size=3)
    file = read(written.path)
    assert sorted(written.unreadable) == [str(photos / x) for x in ("test/a/001.png", "train/b/002.png")]
    assert (written.rows, file["patches"].shape, file["names"][0]) == (11, (11, 2, 2, 16), "=é.png")
    images = np.stack([Image.open(photos / name) for name in file["names"]])
    np.testing.assert_allclose(file["embeddings"], features(encoder, open_data(images).train)[0], atol=1e-5)
    np.testing.assert_allclose(file["patches"].mean((1, 2)), file["embeddings"], atol=1e-5)


def test_a_transformers_folder_serves_embed_eval_and_dedup(photos, tmp_path, capsys):
    transformers_folder(source := tmp_path / "source")
    assert main(f"embed {source} --data {photos} --out {tmp_path}/e.npz --patches".split()) == 0
    assert "Saved 13 embeddings of 16 features" in capsys.readouterr().out
    assert read(tmp_path / "e.npz")["patches"].shape == (13, 4, 4, 16)
    assert evaluate(source, photos)["untrained"]["top1"] >= 0
    assert "train/a/000.png" in deduplicate(photos, source, threshold=0.99999).groups["=é.png"]


def test_a_fixed_size_vit_takes_another_size_and_swins_map_is_channels_last(tmp_path):
    embed(
        timm.create_model("test_vit", num_classes=0), PIXELS, tmp_path / "e.npz", patches=True, image_size=32
    )
    assert read(tmp_path / "e.npz")["patches"].shape == (12, 2, 2, 64)
    swin = create_encoder("swin_tiny_patch4_window7_224", 16, embed_dim=6, depths=(1, 1), num_heads=(1, 1))
    embed(swin, PIXELS, tmp_path / "e.npz", patches=True)
    assert read(tmp_path / "e.npz")["patches"].shape == (12, 2, 2, 12)


def test_arrays_keep_their_splits_apart(tmp_path):
    np.savez(tmp_path / "data.npz", x_train=PIXELS[:2], x_test=PIXELS[2:3])
    embed(small_resnet(), tmp_path / "data.npz", tmp_path / "e.npz")
    assert read(tmp_path / "e.npz")["names"].tolist() == ["train/image 0", "train/image 1", "test/image 0"]


def test_the_file_may_lie_among_photographs_but_not_among_arrays(photos, tmp_path):
    assert embed(small_resnet(), photos, photos / "e.npz").rows == 13
    (tmp_path / "arrays").mkdir()
    np.savez(tmp_path / "arrays/data.npz", images=PIXELS)
    with pytest.raises(ValueError, match="taken for a part of the data"):
        embed(small_resnet(), tmp_path / "arrays", tmp_path / "arrays/data.npz")


def test_the_rows_are_not_kept_in_memory(tmp_path):
    tracemalloc.start()
    with embedding_files.NpzWriter(tmp_path / "e.npz", {"embeddings": (1024,)}) as writer:
        for _ in range(200):
            writer.write(["a"] * 64, [np.ones((64, 1024), np.float32)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.25 * (tmp_path / "e.npz").stat().st_size


def test_a_failure_keeps_the_earlier_file_and_leaves_no_other(tmp_path):
    (tmp_path / "e.npz").write_text("earlier")
    with pytest.raises(ZeroDivisionError):
        embed(small_resnet(), PIXELS, tmp_path / "e.npz", on_progress=lambda *_: 1 / 0)
    assert (os.listdir(tmp_path), (tmp_path / "e.npz").read_text()) == (["e.npz"], "earlier")


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("e.csv", {}, "must end in .npz or .parquet"),
        ("absent/e.npz", {}, "cannot write"),
        ("data.npz", {}, "is the data itself"),
        ("e.npz", {"patches": True}, "patch features need a timm or transformers model"),
        ("e.npz", {}, "the disk has 0.0 GB free"),
    ],
)
def test_bad_input_is_refused_before_the_work(tmp_path, out, options, message, monkeypatch):
    np.savez(tmp_path / "data.npz", images=PIXELS)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(ValueError, match=message):
        embed(nn.Flatten(), tmp_path / "data.npz", tmp_path / out, image_size=8, **options)
    assert os.listdir(tmp_path) == ["data.npz"]


@pytest.mark.parametrize("kind", ["timm", "transformers"])
def test_a_saved_classifier_gives_the_reported_score(kind, tmp_path):
    source, out = tmp_path / "source", tmp_path / "classifier"
    save_encoder(small_resnet(), source) if kind == "timm" else transformers_folder(source)
    train, test = (TensorDataset(*map(torch.from_numpy, tints(8, seed, noise=60))) for seed in (0, 1))
    result = evaluate(source, train, "finetune", test=test, epochs=6, untrained=False, out=out)
    classifier = load_classifier(out)
    logits, _ = features(classifier, open_data(test).train)
    assert 100 * (logits.argmax(1) == test.tensors[1]).double().mean() == pytest.approx(result["top1"])
    assert result["top1"] > 30
    images = torch.randn(2, 3, 16, 16)
    assert load_encoder(out)(images).shape == (2, 16)
    if kind == "timm":
        model = timm.create_model(f"local-dir:{out}", pretrained=True).eval()
        torch.testing.assert_close(model(images), classifier(images))
        automatic = transformers.AutoModelForImageClassification.from_pretrained(out)
        torch.testing.assert_close(automatic(images).logits, classifier(images), rtol=1e-4, atol=1e-4)
        assert list(automatic.config.id2label.values()) == classifier.classes
    with pytest.raises(ValueError, match="needs a new or empty folder"):
        evaluate(source, train, "finetune", out=out)
    with pytest.raises(ValueError, match="only finetune saves a classifier"):
        evaluate(source, train, "knn", out=tmp_path / "other")
