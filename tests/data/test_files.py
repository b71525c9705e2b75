"""CIFAR, IDX and NumPy files."""

import gzip
import pickle
import struct

import numpy as np
import pytest

from tests.data.samples import everything, noise, save
from tilefuse.data import open_data

PIXELS = noise(6, 3, 32, 32)
NHWC, GREY = PIXELS.transpose(0, 2, 3, 1), PIXELS[:, :1, :7, :9]
LABELS = np.array([3, 0, 9, 1, 1, 2], np.uint8)


def _assert_contents(images, pixels, labels=None):
    read, sizes, _ = everything(images)
    assert read.shape == (len(pixels), 3, *pixels.shape[2:])
    assert (read.numpy() == pixels).all()
    assert sizes.tolist() == [list(pixels.shape[2:])] * len(pixels)
    assert images.labels is None if labels is None else images.labels.tolist() == list(labels)


def _records(rows, *labels):
    return np.column_stack([*labels, PIXELS.reshape(6, -1)])[rows].tobytes()


def _idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


@pytest.mark.parametrize("path", [".", "inner"])
def test_cifar_10(tmp_path, path):
    save(tmp_path / "inner/preview.png")
    for name, rows in {"data_batch_1": [0, 1], "data_batch_2": [2, 3], "test_batch": [4, 5]}.items():
        (tmp_path / f"inner/{name}.bin").write_bytes(_records(rows, LABELS))
    (tmp_path / "inner/batches.meta.TXT").write_text("\ufeff" + " \r\n".join("abcdefghij") + "\n\n", "utf-8")
    train, test = open_data(tmp_path / path)
    _assert_contents(train, PIXELS[:4], LABELS[:4])
    _assert_contents(test, PIXELS[4:], LABELS[4:])
    assert train.classes == test.classes == list("abcdefghij")
    _assert_contents(open_data(tmp_path / "inner/test_batch.bin").train, PIXELS[4:], LABELS[4:])


def test_cifar_100_has_its_fine_labels(tmp_path):
    (tmp_path / "train.bin").write_bytes(_records([0, 1, 2], LABELS, LABELS + 90))
    (tmp_path / "test.bin").write_bytes(_records([3], LABELS, LABELS + 90))
    train, test = open_data(tmp_path)
    _assert_contents(train, PIXELS[:3], [93, 90, 99])
    _assert_contents(test, PIXELS[3:4], [91])


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("{}-{}-idx{}-ubyte", bytes),
        ("MNIST/raw/{}-{}-idx{}-ubyte.gz", gzip.compress),
        ("{}-{}.idx{}-ubyte", bytes),
        ("emnist-digits-{}-{}-idx{}-ubyte.gz", bytes),
        ("{0}-{1}-idx{2}-ubyte/{0}-{1}-idx{2}-ubyte", bytes),
    ],
)
def test_idx(tmp_path, name, pack):
    for split, rows in {"train": slice(4), "t10k": slice(4, 6)}.items():
        for kind, array in {"images": GREY[rows, 0], "labels": LABELS[rows]}.items():
            path = tmp_path / name.format(split, kind, array.ndim)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pack(_idx(array)))
    train, test = open_data(tmp_path)
    _assert_contents(train, GREY[:4], LABELS[:4])
    _assert_contents(test, GREY[4:], LABELS[4:])


IMAGES, IDX = "train-images-idx3-ubyte", _idx(GREY[:, 0])
BATCH = _records([0, 1], LABELS)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"data_batch_1.bin": BATCH[:-1]}, "data_batch_1.bin is truncated"),
        ({"data_batch_1.bin": BATCH, "test_batch.bin": b""}, "test_batch.bin is truncated"),
        ({"data_batch_1.bin": b"\xff" * 3073}, "has the label 255"),
        ({"data_batch_1.bin": BATCH, "batches.meta.txt": b"cat"}, "names 10 classes"),
        ({"data_batch_1": pickle.dumps({})}, "could run code.*use the binary version"),
        ({"train": pickle.dumps({})}, "could run code.*use the binary version"),
        ({"a/data_batch_1.bin": BATCH, "b/0.png": b""}, "several data sets"),
        ({IMAGES: IDX[:-1]}, "is truncated: the shape"),
        ({IMAGES: IDX[:9]}, "within its header"),
        ({IMAGES: IDX + b"0"}, "too long"),
        ({IMAGES: gzip.compress(IDX, mtime=0)[:-9]}, "truncated or damaged"),
        ({IMAGES: b"<html>"}, "no IDX magic number"),
        ({IMAGES: _idx(LABELS)}, "does not hold images"),
        ({IMAGES: IDX, "train-labels-idx1-ubyte": _idx(LABELS[:5])}, r"6 images, but .* \(5,\)"),
        ({IMAGES: IDX, f"other-{IMAGES}": IDX}, "several IDX sets"),
        ({"a.npz": b"text"}, "not a NumPy file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_reported_with_the_cause(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        open_data(tmp_path)


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (PIXELS, PIXELS),
        (NHWC, PIXELS),
        (np.asfortranarray(NHWC), PIXELS),
        (NHWC / 255, PIXELS),
        ((NHWC / 255).astype(np.float16), PIXELS),
        (NHWC.astype(">f4"), PIXELS),
        (NHWC.astype(np.int64), PIXELS),
        (NHWC.astype(np.uint16) * 257, PIXELS),
        (np.pad(NHWC, [(0, 0)] * 3 + [(0, 1)], constant_values=255), PIXELS),
        (GREY[:, 0], GREY),
        (GREY[:, 0, ..., None], GREY),
        (GREY > 127, (GREY > 127) * 255),
    ],
)
def test_layouts_and_types(tmp_path, array, expected):
    np.save(tmp_path / "a.npy", array)
    _assert_contents(open_data(tmp_path / "a.npy").train, expected)


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "train_images train_labels val_images val_labels",
        "trainX trainY testX testY",
        "Xtrain ytrain XTEST YTEST",
    ],
)
@pytest.mark.parametrize("separate", [False, True])
def test_usual_names(tmp_path, keys, separate):
    arrays = dict(zip(keys.split(), (NHWC[:4], LABELS[:4, None], NHWC[4:], LABELS[4:, None]), strict=True))
    if separate:
        for key, array in arrays.items():
            np.save(tmp_path / key, array)
    else:
        np.savez_compressed(tmp_path / "set.npz", **arrays)
    train, test = open_data(tmp_path)
    _assert_contents(train, PIXELS[:4], LABELS[:4])
    _assert_contents(test, PIXELS[4:], LABELS[4:])


@pytest.mark.parametrize(
    ("arrays", "labels"),
    [
        ({"arr_0": NHWC, "arr_1": LABELS}, LABELS),
        ({"images": NHWC, "masks": GREY, "labels": LABELS * 1.0, "label_names": list("abc")}, LABELS),
        ({"x": NHWC, "y": np.eye(10)[LABELS], "notes": {}}, LABELS),
        ({"x": NHWC, "y": list("bacabb")}, [1, 0, 2, 0, 1, 1]),
        ({"x": NHWC, "y": [-1, 1, 1, -1, 1, 1]}, [0, 1, 1, 0, 1, 1]),
        ({"x": NHWC, "y": np.ones((6, 3))}, None),
        ({"x": NHWC, "y": LABELS / 7}, None),
        ({"faces": NHWC, "ids": LABELS}, None),
    ],
)
def test_labels(tmp_path, arrays, labels):
    np.savez(tmp_path / "a.npz", **arrays)
    _assert_contents(open_data(tmp_path / "a.npz").train, PIXELS, labels)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": NHWC, "b": NHWC}, "several arrays could be the images: a .*, b "),
        ({"x": noise(6, 784)}, r"no array has the shape of images.*x \(6, 784\)"),
        ({"x": noise(6, 3, 8, 3)}, "first or last"),
        ({"x": noise(6, 8, 8, 2)}, "1, 3 or 4 channels"),
        ({"x": NHWC[0]}, "one image"),
        ({"x": NHWC[:0]}, "no pixels"),
        ({"x": NHWC / 127.5 - 1}, "from -1 to 1, so their scale is unknown"),
        ({"x": NHWC * np.nan}, "NaN"),
        ({"x": NHWC, "y": LABELS[:5]}, r"6 images, but y has shape \(5,\)"),
        ({"x": NHWC.astype(object)}, "pickled"),
    ],
)
def test_ambiguous_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ValueError, match=f"a.npz: .*{message}"):
        open_data(tmp_path / "a.npz")


@pytest.mark.parametrize(("name", "write"), [("a.npy", np.save), ("a.npz", np.savez_compressed)])
@pytest.mark.parametrize("length", [7, 50, 5000])
def test_a_truncated_numpy_file(tmp_path, name, write, length):
    write(tmp_path / name, NHWC)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:length])
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        open_data(tmp_path / name)
