import json
import math
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

from tilefuse.curation import deduplicate, near_duplicates
from tilefuse.data import open_data


@pytest.mark.parametrize(("block", "protected"), [(1024, 0), (7, 0), (7, 10), (7, 90)])
def test_it_equals_the_plain_greedy_search(monkeypatch, block, protected):
    monkeypatch.setattr("tilefuse.curation.similarity._BLOCK", block)
    rows = torch.randn(90, 3, generator=torch.Generator().manual_seed(0))
    matrix = F.normalize(rows) @ F.normalize(rows).T
    kept, expected = [], []
    for row in range(90):
        nearest = max(kept, key=lambda other: matrix[row, other], default=None)
        dropped = row >= protected and kept and matrix[row, nearest] >= 0.9
        expected.append(nearest if dropped else row)
        kept += [] if dropped else [row]
    representatives, cosines = near_duplicates(rows, 0.9, protected=protected)
    assert representatives.tolist() == expected
    torch.testing.assert_close(cosines, matrix[range(90), expected])


def test_a_chain_of_neighbours_is_not_one_group():
    angles = torch.arange(5) * 0.1
    rows = torch.stack([angles.cos(), angles.sin()], 1)
    assert near_duplicates(rows, math.cos(0.15))[0].tolist() == [0, 0, 2, 2, 4]


def test_a_threshold_of_one_finds_equal_rows():
    rows = torch.randn(20, 512, generator=torch.Generator().manual_seed(0)).repeat(3, 1)
    assert near_duplicates(rows, 1.0, protected=10)[0].tolist() == list(range(20)) * 3


def _picture(path, seed, size=48):
    path.parent.mkdir(parents=True, exist_ok=True)
    blobs = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    Image.fromarray(blobs).resize((size, size)).save(path)


def _contents(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def _run(folder, **options):
    return deduplicate(folder, nn.Flatten(), image_size=8, **options)


@pytest.fixture
def photos(tmp_path):
    _picture(tmp_path / "photos/cat/a.jpg", 0, size=24)
    _picture(tmp_path / "photos/cat/large.png", 0)
    _picture(tmp_path / "photos/dog/b.png", 1)
    _picture(tmp_path / "photos/dog/b (1).png", 1)
    (tmp_path / "photos/dog/empty.png").touch()
    return tmp_path / "photos"


@pytest.mark.parametrize("copy", [False, True])
def test_the_largest_of_each_group_goes_to_a_new_folder(photos, tmp_path, monkeypatch, copy):
    monkeypatch.chdir(tmp_path)
    before, out = _contents(photos), tmp_path / "new/clean"
    found = _run("photos", out="new/clean", copy=copy)
    assert found.kept == ["cat/large.png", "dog/b.png"]
    assert [list(group) for group in found.groups.values()] == [["cat/a.jpg"], ["dog/b (1).png"]]
    assert found.unreadable == {"dog/empty.png": "the file is empty"}
    assert _contents(photos) == before
    written = _contents(out)
    assert json.loads(written.pop("duplicates.json"))["groups"] == found.groups
    assert written == {name: before[name] for name in found.kept}
    assert (out / "dog/b.png").is_symlink() != copy
    assert open_data(out).train.classes == ["cat", "dog"]


def test_the_test_split_is_kept_whole_and_its_duplicates_leave_the_train_split(tmp_path):
    for name, seed, size in [("train/a", 0, 64), ("train/b", 1, 64), ("val/c", 0, 32), ("val/d", 0, 32)]:
        _picture(tmp_path / f"{name}.png", seed, size)
    assert _run(tmp_path).kept == ["train/b.png", "val/c.png", "val/d.png"]


def test_a_failed_write_leaves_no_folder(photos, tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left")

    monkeypatch.setattr(shutil, "copyfile", full)
    with pytest.raises(OSError, match="No space"):
        _run(photos, out=tmp_path / "clean", copy=True)
    assert list(tmp_path.iterdir()) == [photos]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "photos"}, "never changed"),
        ({"out": "link/clean"}, "never changed"),
        ({"out": "notes"}, "not an empty folder"),
        ({"out": "."}, "not an empty folder"),
        ({"out": "notes/clean"}, "cannot write"),
        ({"threshold": 95}, "at most 1; got 95"),
        ({"threshold": math.nan}, "got nan"),
    ],
)
def test_invalid_options_are_refused(photos, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to(photos)
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(ValueError, match=message):
        _run(photos, **options)
