import errno
import itertools
import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from tests.data.samples import everything, noise, save, shades, tree
from tilefuse.data import folders, open_data, training_batches
from tilefuse.data.cache import with_cache
from tilefuse.data.rgbd import open_rgbd

SIDE, COUNT = 21, 6
RECORD = 32 + 1328  # bytes: the header, and 3×21×21 pixels padded to whole words


@pytest.fixture
def images(tmp_path):
    (tmp_path / "data").mkdir()
    for number, pixels in enumerate(noise(COUNT, 30, 40, 3)):
        Image.fromarray(pixels[number:]).save(tmp_path / f"data/{number}.{'jpg' if number % 2 else 'png'}")
    return open_data(tmp_path / "data").train


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that this process decodes."""
    names, decode = [], folders.decode

    def recording(path, side, **options):
        names.append(os.path.basename(path))
        return decode(path, side, **options)

    monkeypatch.setattr(folders, "decode", recording)
    return names


def _cached(images, cache, side=SIDE):
    return with_cache(images, side, cache, lambda _: None)


def _read(images, side=SIDE, workers=0):
    return [x.tolist() for x in everything(images, side, workers)]


def _file(cache):
    (path,) = cache.iterdir()
    return path


def test_later_epochs_and_runs_decode_nothing_and_get_the_same_batches(images, cache, decoded):
    def batches(images):
        return list(itertools.islice(training_batches(images, 3, side=SIDE, seed=0, workers=0), 6))

    expected = batches(images)
    decoded.clear()
    for _ in range(2):
        torch.testing.assert_close(batches(_cached(images, cache)), expected, rtol=0, atol=0)
        assert len(decoded) == COUNT


def test_workers_and_other_runs_fill_one_file(images, cache, decoded):
    expected = _read(images)
    first, second = _cached(images, cache), _cached(images, cache)
    assert _read(first, workers=2) == expected
    decoded.clear()
    assert _read(second) == _read(pickle.loads(pickle.dumps(second))) == expected
    assert not decoded


def test_it_states_its_size_first_and_reserves_it(images, cache):
    said = []
    cached = with_cache(images, SIDE, cache, lambda line: said.append((line, cache.exists())))
    assert said == [(f"The cache of 6 images at 21 pixels takes 8.2 kB: {_file(cache)}", False)]
    assert _file(cache).read_bytes() == bytes(COUNT * RECORD)
    assert cached.fingerprint() == images.fingerprint()


def test_each_side_crop_and_subset_has_its_own_file(images, cache):
    cases = [(images, SIDE), (images, 8), (images.squares(), SIDE), (images.subset([4, 1, 4]), SIDE)]
    for chosen, side in cases * 2:
        cached = _cached(chosen, cache, side)
        assert _read(cached, side) == _read(chosen, side)
        assert _read(cached, 5) == _read(chosen, 5)
    assert sorted(x.stat().st_size for x in cache.iterdir()) == [6 * 224, 2 * RECORD, 6 * RECORD, 6 * RECORD]


def test_a_changed_file_is_decoded_again_even_with_its_size_and_mtime(tmp_path, cache):
    paths = [tmp_path / f"{number}.bmp" for number in range(3)]
    for shade, path in enumerate(paths, 100):
        Image.new("L", (4, 4), shade).save(path)
    cached = _cached(open_data(tmp_path).train, cache)
    assert shades(everything(cached, SIDE)[0]) == [100, 101, 102]
    save(paths[0], 50)
    before = paths[1].stat()
    Image.new("L", (4, 4), 51).save(paths[1])
    while paths[1].stat().st_ctime_ns == before.st_ctime_ns:  # some file systems have a coarse clock
        paths[1].touch()
    os.utime(paths[1], ns=(before.st_atime_ns, before.st_mtime_ns))
    paths[2].unlink()
    assert shades(everything(cached, SIDE)[0]) == [50, 51]
    assert cached.unreadable == {str(paths[2]): "No such file or directory"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda record: record[:512] + bytes(RECORD - 512),
        lambda record: bytes(32) + record[32:],
        lambda record: record[:16] + b"\x07" + record[17:],
        lambda record: record[:-9] + bytes([record[-9] ^ 1]) + record[-8:],
        lambda record: record[:200] + record[712:1224] + record[200:712] + record[1224:],
    ],
    ids=["half written", "no header", "height", "one bit", "blocks swapped"],
)
def test_a_damaged_record_is_decoded_again_and_repaired(images, cache, decoded, damage):
    expected = _read(_cached(images, cache))
    content = _file(cache).read_bytes()
    _file(cache).write_bytes(content[:RECORD] + damage(content[RECORD : 2 * RECORD]) + content[2 * RECORD :])
    decoded.clear()
    assert _read(_cached(images, cache)) == expected
    assert decoded == ["1.jpg"]
    assert _file(cache).read_bytes() == content


def test_a_file_that_was_left_short_is_completed(images, cache, decoded):
    expected = _read(_cached(images, cache))
    os.truncate(_file(cache), 4 * RECORD + 100)
    decoded.clear()
    assert _read(_cached(images, cache)) == expected
    assert decoded == ["4.png", "5.jpg"]


@pytest.mark.parametrize("lose", [os.unlink, lambda path: os.truncate(path, 0)], ids=["deleted", "emptied"])
def test_a_run_outlives_its_cache(images, cache, lose):
    cached = _cached(images, cache)
    lose(_file(cache))
    assert _read(pickle.loads(pickle.dumps(cached))) == _read(cached) == _read(images)


def _failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_failed_write_is_reported_once_and_the_run_goes_on(images, cache, monkeypatch, caplog):
    monkeypatch.setattr(os, "pwrite", _failing(errno.ENOSPC))
    assert _read(_cached(images, cache)) == _read(images)
    assert caplog.messages == [f"no longer adding to the cache {_file(cache)}: No space left on device"]


def test_a_disk_that_is_too_small_is_refused_unless_the_file_is_there(images, cache, monkeypatch):
    expected = _read(_cached(images, cache))
    kept, usage = _file(cache), shutil.disk_usage(cache)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2000))
    with pytest.raises(ValueError, match=r"cache: it needs 7\.4 kB, and the disk has 2\.0 kB free"):
        _cached(images, cache, 20)
    assert _file(cache) == kept
    assert _read(_cached(images, cache)) == expected


def test_a_failed_reservation_is_refused_and_an_unsupported_one_is_not(images, cache, monkeypatch):
    monkeypatch.setattr(os, "posix_fallocate", _failing(errno.EDQUOT), raising=False)
    with pytest.raises(ValueError, match=r"cannot keep a cache in .*quota"):
        _cached(images, cache)
    assert not list(cache.iterdir())
    monkeypatch.setattr(os, "posix_fallocate", _failing(errno.EOPNOTSUPP))
    assert _read(_cached(images, cache)) == _read(images)


def test_a_path_that_is_no_folder_is_refused(images, cache):
    cache.write_text("mine")
    with pytest.raises(ValueError, match=r"cannot keep a cache in .*cache: File exists"):
        _cached(images, cache)
    assert cache.read_text() == "mine"


@pytest.mark.parametrize("inside", [".", "cache", "cat", "test"])
def test_a_cache_inside_the_data_does_not_change_it(tmp_path, inside):
    images = open_data(tree(tmp_path, "cat/0.png", "train/1.png")).train
    cached = _cached(images, tmp_path / inside)
    _read(cached)
    after = open_data(tmp_path).train
    assert after.fingerprint() == images.fingerprint()
    assert (after.classes, after.labels.tolist()) == (cached.classes, cached.labels.tolist())


def test_rgbd_pairs_follow_their_depth_and_their_settings(tmp_path, cache, decoded):
    def write_depth(depth, **options):
        Image.fromarray(depth.astype(np.uint16)).save(tmp_path / "depth/0.png", **options)

    def pairs(field_of_view=60):
        return open_rgbd(tmp_path, field_of_view=field_of_view, farthest=10)

    save(tmp_path / "rgb/0.png", size=(16, 16))
    (tmp_path / "depth").mkdir()
    write_depth(np.full((16, 16), 2000))
    cached = _cached(pairs(), cache)
    flat = _read(cached)
    write_depth(np.arange(1000, 5096, 16).reshape(16, 16), compress_level=0)
    sloped = _read(pairs())
    assert _read(cached) == sloped != flat
    assert _read(_cached(pairs(90), cache)) == _read(pairs(90)) != sloped
    decoded.clear()
    assert _read(_cached(pairs(), cache)) == sloped
    assert not decoded


@pytest.mark.parametrize(
    ("wrap", "reason"), [(torch.clone, "in memory"), (TensorDataset, "serves image files")]
)
def test_other_sources_go_on_without_it(cache, wrap, reason):
    images, said = open_data(wrap(torch.rand(2, 3, 8, 8))).train, []
    assert with_cache(images, SIDE, cache, said.append) is images
    (line,) = said
    assert reason in line
    assert not cache.exists()
