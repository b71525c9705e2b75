"""Several folders, lists of paths, HEIC, tar shards, parquet and Hugging Face data sets."""

import io
import itertools
import pickle
import sys
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.tints import tints, write_folder
from tilefuse.data import open_data, ordered_batches, training_batches

PIXELS, LABELS = tints(4, seed=0, classes=3)


def pixels_of(images, workers=0):
    batches = ordered_batches(images, 5, side=8, workers=workers)
    return torch.cat([pixels for pixels, _, _ in batches]).movedim(1, -1).numpy()


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_shard(path, rows, more=()):
    members = [
        x
        for row in rows
        for x in ((f"{row:02}.png", png(PIXELS[row])), (f"{row:02}.cls", b"%d\n" % LABELS[row]))
    ]
    with tarfile.open(path, "w") as archive:
        for name, content in [*members, *more]:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def test_several_folders_share_their_classes_by_name_and_a_file_counts_once(tmp_path):
    write_folder(tmp_path / "one", PIXELS[:8], LABELS[:8])
    write_folder(tmp_path / "two", PIXELS[4:], LABELS[4:])
    images = open_data([tmp_path / "one", tmp_path / "two", f"{tmp_path}/two/../one"]).train
    assert (images.classes, images.labels.tolist()) == (["a", "b", "c"], [*LABELS[:8], *LABELS[4:]])
    assert images.short_name(8) == "two/b/000.png"
    np.testing.assert_array_equal(pixels_of(images), np.concatenate([PIXELS[:8], PIXELS[4:]]))


def test_a_folder_and_a_shard_combine_and_an_array_does_not(tmp_path):
    write_folder(tmp_path / "one", PIXELS[:8], LABELS[:8])
    write_shard(tmp_path / "0.tar", range(8, 12))
    np.testing.assert_array_equal(pixels_of(open_data([tmp_path / "one", tmp_path / "0.tar"]).train), PIXELS)
    np.save(tmp_path / "x.npy", PIXELS)
    with pytest.raises(ValueError, match="arrays cannot"):
        open_data([tmp_path / "one", tmp_path / "x.npy"])


@pytest.mark.parametrize("line", ["{}\n", '"{}"\r\n\r\n', " ./{} \r", "ROOT/{}\n"])
def test_a_list_of_paths_keeps_its_order_however_it_is_saved(line, tmp_path):
    write_folder(tmp_path / "my photos", PIXELS, LABELS)
    names = [f"my photos/{'abc'[LABELS[row]]}/{row:03}.png" for row in (9, 0, 5)]
    text = "".join(map(line.replace("ROOT", str(tmp_path)).format, names))
    (tmp_path / "list.txt").write_bytes(text.encode("utf-8-sig"))
    images = open_data(tmp_path / "list.txt").train
    np.testing.assert_array_equal(pixels_of(images), PIXELS[[9, 0, 5]])
    assert images.labels.tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "lists no paths"),
        ("a.png".encode("utf-16"), "save it as UTF-8"),
        (b"a.png", "a.png: No such file"),
    ],
)
def test_a_bad_list_is_refused(content, message, tmp_path):
    (tmp_path / "list.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        open_data(tmp_path / "list.txt")


def test_heic_is_read_upright_and_its_missing_plugin_is_named(tmp_path, monkeypatch):
    import pillow_heif

    image, exif = Image.new("RGB", (64, 32), "red"), Image.Exif()
    image.paste("blue", (32, 0, 64, 32))
    exif[0x0112] = 6  # turn it clockwise
    pillow_heif.from_pillow(image).save(tmp_path / "a.HEIC", exif=exif.tobytes())
    pixels, sizes, _ = next(ordered_batches(open_data(tmp_path).train, 1, side=8))
    assert sizes.tolist() == [[64, 32]]
    assert pixels[0, :, [0, -1], 4].argmax(0).tolist() == [0, 2]

    monkeypatch.delitem(Image.EXTENSION, ".heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ModuleNotFoundError, match=r"tilefuse\[data\]"):
        open_data(tmp_path)
    image.save(tmp_path / "b.png")  # with half of them readable, the others are skipped
    assert len(pixels_of(images := open_data(tmp_path).train)) == 1
    assert "tilefuse[data]" in images.unreadable[str(tmp_path / "a.HEIC")]


def test_shards_have_labels_and_splits_and_leave_out_masks(tmp_path):
    write_shard(tmp_path / "x-train-0.tar", range(5), [("00.mask.png", png(PIXELS[9])), ("._01.png", b"")])
    write_shard(tmp_path / "x-train-1.tar", range(5, 9))
    write_shard(tmp_path / "x-val-0.tar", range(9, 12))
    train, test = open_data(tmp_path)
    np.testing.assert_array_equal(pixels_of(pickle.loads(pickle.dumps(train)), workers=1), PIXELS[:9])
    assert (test.labels.tolist(), test.short_name(0)) == ([2, 2, 2], "x-val-0.tar/09.png")


def test_shards_given_one_by_one_keep_their_splits_and_metadata_beside_them_is_ignored(tmp_path):
    write_shard(tmp_path / "train-0.tar", range(9))
    write_shard(tmp_path / "val-0.tar", range(9, 12))
    for name in ("train-0.parquet", "train-1.tar", "test-0.tar"):
        (tmp_path / name).write_text("torn")
    for source in (tmp_path, sorted(tmp_path.glob("*.tar"))):
        assert list(map(len, open_data(source))) == [9, 3]


def test_shards_split_among_ranks_and_resume_at_any_step(tmp_path):
    for number in range(3):
        write_shard(tmp_path / f"{number}.tar", range(4 * number, 4 * number + 4))

    def batches(**options):
        stream = training_batches(open_data(tmp_path).train, 4, side=8, seed=0, workers=0, **options)
        return [pixels for pixels, _ in itertools.islice(stream, 3)]

    whole, first, second = batches(), batches(rank=0, ranks=2), batches(rank=1, ranks=2, start=2)
    assert len(torch.cat(whole).unique(dim=0)) == 12
    assert torch.equal(torch.cat([first[2], second[0]]), whole[2])


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: x[:700],
        lambda x: x[:2048],
        lambda x: x[:2048] + b"?" * 512 + x[2560:],
        lambda x: b"",
        lambda x: b"<html>",
    ],
)
def test_a_damaged_shard_is_named_and_skipped(damage, tmp_path, caplog):
    write_shard(tmp_path / "0.tar", range(6))
    write_shard(bad := tmp_path / "1.tar", range(6, 12))
    bad.write_bytes(damage(bad.read_bytes()))
    images = open_data(tmp_path).train
    assert (len(images), list(images.unreadable)) == (6, [str(bad)])
    assert f"skipping {bad}: a damaged shard" in caplog.text
    with pytest.raises(ValueError, match=r"1.tar is a damaged shard"):
        open_data(bad)


@pytest.fixture
def table(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    columns = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=["a", "b", "c"]))
    return datasets.Dataset.from_dict({"img": [{"bytes": png(x)} for x in PIXELS], "label": LABELS}, columns)


def test_parquet_shards_have_classes_and_splits_and_a_damaged_one_is_skipped(table, tmp_path):
    (data := tmp_path / "data [1]").mkdir()
    for name, rows in {"train-0": range(5), "train-2": range(5, 9), "test-0": range(9, 12)}.items():
        (data / f"{name}.parquet").write_bytes(parquet(table.select(rows)))
    (data / "train-1.parquet").write_bytes(parquet(table)[:500])
    train, test = open_data(data)
    np.testing.assert_array_equal(pixels_of(train, workers=1), PIXELS[:9])
    assert (train.classes, train.short_name(6), test.labels.tolist()) == (
        list("abc"),
        "train-2.parquet/1",
        [2] * 3,
    )
    assert list(train.unreadable) == [str(data / "train-1.parquet")]


def parquet(table):
    table.to_parquet(file := io.BytesIO())
    return file.getvalue()


def test_parquet_from_pandas_has_plain_bytes_and_text_labels(table, tmp_path):
    import pandas as pd

    frame = pd.DataFrame({"photo": [png(PIXELS[0]), None, png(PIXELS[1])], "label": ["dog", "cat", "cat"]})
    frame.to_parquet(tmp_path / "a.parquet")
    images = open_data(tmp_path / "a.parquet").train
    np.testing.assert_array_equal(pixels_of(images), PIXELS[:2])
    assert (images.classes, images.labels.tolist()) == (["cat", "dog"], [1, 0, 0])
    frame[["label"]].to_parquet(tmp_path / "b.parquet")
    with pytest.raises(ValueError, match="no column of image files"):
        open_data(tmp_path / "b.parquet")


def test_a_data_set_is_read_from_memory_from_disk_and_by_its_name(table, tmp_path, monkeypatch):
    import datasets

    splits = datasets.DatasetDict(train=table.select(range(11, 2, -1)), validation=table.select(range(3)))
    splits.save_to_disk(tmp_path / "saved")
    monkeypatch.setattr(datasets, "load_dataset", {"owner/name": splits}.__getitem__)
    for source in (splits, tmp_path / "saved", "hf://datasets/owner/name"):
        train, test = open_data(source)
        np.testing.assert_array_equal(pixels_of(train), PIXELS[:2:-1])
        assert (train.labels.tolist(), len(test)) == (list(LABELS[:2:-1]), 3)
