import os

import numpy as np
import pytest
from PIL import Image

from tests.data.samples import everything, save, shades, tree
from tilefuse.data import open_data


def _named(images):
    """Maps each image's number (its shade minus 100) to its class."""
    if images is None:
        return None
    labels = images.labels
    classes = [None] * len(images) if labels is None else [images.classes[x] for x in labels]
    return {shade - 100: x for shade, x in zip(shades(everything(images)[0]), classes, strict=True)}


@pytest.mark.parametrize("wrapper", ["", "download/pets/"])
@pytest.mark.parametrize(
    ("names", "train", "test"),
    [
        ("a b", {0: None, 1: None}, None),
        ("cat/a dog/b dog/old/c", {0: "cat", 1: "dog", 2: "dog"}, None),
        ("cat/a dog/b c", {0: None, 1: None, 2: None}, None),
        ("bus/a train/b", {0: "bus", 1: "train"}, None),
        ("train/cat/a train/dog/b", {0: "cat", 1: "dog"}, None),
        ("train/a test/b", {0: None}, {1: None}),
        ("Train/cat/a Train/dog/b Valid/dog/c", {0: "cat", 1: "dog"}, {2: "dog"}),
        ("train/cat/a train/dog/b val/cat/c test/dog/d", {0: "cat", 1: "dog"}, {3: "dog"}),
        ("train/cat/a train/dog/b val/cat/c test/d", {0: "cat", 1: "dog"}, {2: "cat"}),
        ("train/cat/i/a train/dog/i/b test/i/c", {0: "cat", 1: "dog"}, {2: None}),
        ("s_train/s/cat/a s_train/s/dog/b s_test/t/dog/c", {0: "cat", 1: "dog"}, {2: "dog"}),
    ],
)
def test_layouts(tmp_path, wrapper, names, train, test):
    data = open_data(tree(tmp_path, *(f"{wrapper}{name}.png" for name in names.split())))
    assert (_named(data.train), _named(data.test)) == (train, test)


def test_splits_use_the_same_class_ids(tmp_path):
    data = open_data(tree(tmp_path, "train/b/0.png", "train/c/0.png", "test/a/0.png", "test/c/0.png"))
    assert data.train.classes == data.test.classes == ["a", "b", "c"]
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([1, 2], [0, 2])


def test_unlabelled_and_ignored_images_cause_warnings(tmp_path, caplog):
    open_data(tree(tmp_path, "train/a/0.png", "train/stray.png", "test/a/0.png", "extra/0.png"))
    assert "extra/0.png" in caplog.messages[0]
    assert "train/stray.png" in caplog.messages[1]


def test_stray_files_and_odd_names(tmp_path):
    tree(tmp_path, "a/IMG.JPG", "a/é [1] $x.Png", "b/two\nlines.jpeg", "b/folder.png/x.png")
    for name in ("__MACOSX/a/x.png", "a/._IMG.JPG", ".cache/x.png", "a/.ipynb_checkpoints/x.png"):
        save(tmp_path / name)
    for name in ("README.md", "labels.csv", ".DS_Store", "a/Thumbs.db", "features.npy", "train.bin"):
        (tmp_path / name).write_text("stray")
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "a/pipe.png")
    images = open_data(tmp_path).train
    assert _named(images) == {0: "a", 1: "a", 2: "b", 3: "b"}
    assert (images.classes, images.unreadable) == (["a", "b"], {})


@pytest.mark.parametrize("mark", [".lock", "checkpoint.safetensors"])
def test_a_run_folder_inside_the_data_is_ignored(tmp_path, mark):
    tree(tmp_path, "cat/0.png", "dog/0.png", "runs/a/pictures/0.png")
    for name in ("runs/a/run.json", f"runs/a/{mark}", "dog/run.json"):
        (tmp_path / name).touch()
    assert _named(open_data(tmp_path).train) == {0: "cat", 1: "dog"}


def test_links_are_followed_once(tmp_path):
    tree(tmp_path, "set/cat/0.png", "elsewhere/0.png", "sibling/0.png", "single.png")
    links = {
        "set/dog": "elsewhere",
        "set/alias": "set/cat",
        "set/cat/up": ".",
        "set/cat/top": "set",
        "elsewhere/again": "elsewhere",
        "set/cat/1.png": "single.png",
        "set/cat/self": "set/cat/self",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert _named(open_data(tmp_path / "set").train) == {0: "cat", 3: "cat", 1: "dog"}


def test_control_characters_in_logged_names_are_escaped(tmp_path, caplog):
    (tree(tmp_path, "a.png") / "b\x1b[2J.png").symlink_to("nowhere")
    everything(open_data(tmp_path).train)
    assert caplog.messages == [f"skipping {tmp_path}/b\\x1b[2J.png: No such file or directory"]


def test_twelve_bit_images_cause_a_darkness_warning(tmp_path, caplog):
    Image.fromarray(np.full((4, 4), 4095, np.uint16)).save(tmp_path / "a.png")
    open_data(tmp_path)
    assert "no brighter than 16 of 255" in caplog.text


def test_the_fingerprint_depends_on_the_images_and_not_on_their_path(tmp_path):
    def fingerprint(path):
        return open_data(path).train.fingerprint()

    first = fingerprint(tree(tmp_path / "one", "a/0.png", "b/0.png"))
    assert first == fingerprint(tree(tmp_path / "two/inner", "a/0.png", "b/0.png").parent)
    assert first != fingerprint(tree(tmp_path / "renamed", "a/0.png", "b/1.png"))
    assert first != open_data(tmp_path / "one").train.subset([1, 0]).fingerprint()
    save(tmp_path / "one/a/0.png", size=(90, 90))
    assert first != fingerprint(tmp_path / "one")


@pytest.mark.parametrize(
    ("file", "path", "message"),
    [
        ("notes.txt", "absent", "absent: No such file"),
        ("notes.txt", ".", "holds no images, only files such as notes.txt"),
        ("notes.doc", "notes.doc", "is not a folder of images"),
        (".hidden", ".", "nor any other visible file"),
        ("a.jpg", ".", "none of the 1 images .* can be read; .*a.jpg: not an image"),
        ("a.jpg", "a.jpg", "is one image"),
        ("set.tar.gz", "set.tar.gz", "unpack it"),
        ("set.zip", ".", "set.zip; unpack it"),
    ],
)
def test_wrong_paths(tmp_path, file, path, message):
    (tmp_path / file).write_text("text")
    with pytest.raises(ValueError, match=message):
        open_data(tmp_path / path)
