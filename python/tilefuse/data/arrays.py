"""In-memory images and labels, and the reader of .npy and .npz files."""

import math
import re
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError

import numpy as np
import torch

from tilefuse.data.images import Data, Images, InMemory, log
from tilefuse.data.pixels import to_uint8_nchw
from tilefuse.utils.printing import printable

_IMAGE_WORDS = {"x", "image", "images", "img", "imgs", "data", "pixels"}
_LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
_SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation"), "val"
)
_MAX_CLASSES = 100_000  # larger labels are treated as ids and renumbered from 0

SplitArrays = tuple[np.ndarray, np.ndarray | None]  # images: uint8 (N, 1 or 3, H, W); labels: (N,)


def in_memory(splits: list[SplitArrays], classes: list[str] | None = None) -> Data:
    """Wraps the train split and an optional test split, numbering their labels consistently."""
    labelled = [labels for _, labels in splits if labels is not None]
    values = np.unique(np.concatenate(labelled)) if labelled else np.arange(0)
    if labelled and values.dtype.kind in "iu" and values[0] >= 0 and values[-1] < _MAX_CLASSES:
        values = np.arange(max(int(values[-1]) + 1, len(classes or ())))
    names = classes or [str(value) for value in values]

    def images(pixels: np.ndarray, labels: np.ndarray | None) -> Images:
        if labels is None:
            return Images(InMemory(torch.from_numpy(pixels)))
        class_ids = torch.from_numpy(np.searchsorted(values, labels.astype(values.dtype)))
        return Images(InMemory(torch.from_numpy(pixels), class_ids, names))

    return Data(*(images(*split) for split in splits))


def open_numpy(path: Path, files: list[Path]) -> Data:
    """Reads one or more files. With several, each file's stem is prefixed to its arrays' names."""
    arrays: dict[str, np.ndarray | None] = {}
    for file in files:
        for key, array in _load(file).items():
            arrays["/".join(filter(None, (file.stem, key))) if len(files) > 1 else key or file.stem] = array
    try:
        groups = {
            split: {x: arrays[x] for x in arrays if _split_of(x) == split}
            for split in (None, "train", "test", "val")
        }
        train = _find_images_and_labels(groups["train"]) or _find_images_and_labels(groups[None])
        test = _find_images_and_labels(groups["test"]) or _find_images_and_labels(groups["val"])
        if not (splits := [split for split in (train, test) if split]):
            raise ValueError(f"no array has the shape of images, such as (N, H, W, C): {_describe(arrays)}")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    return in_memory(splits)


def _load(file: Path) -> dict[str, np.ndarray | None]:
    """A file's arrays by name. An object array maps to None: loading it would unpickle it."""
    with file.open("rb") as stream:
        if not stream.read(6).startswith((b"\x93NUMPY", b"PK")):
            raise ValueError(f"{file} is not a NumPy file: write it with numpy.save or numpy.savez")
        stream.seek(0)
        try:
            loaded = np.load(stream, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return {"": loaded}
            members = {key: _member(loaded, key) for key in loaded.files}
            return {key: x for key, x in members.items() if not isinstance(x, bytes)}
        except MemoryError as error:
            raise ValueError(
                f"{file} does not fit in memory; a folder of images would be streamed"
            ) from error
        except (
            ValueError,
            EOFError,
            OSError,
            RuntimeError,
            TokenError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            if "allow_pickle" in str(error):
                return {"": None}
            raise ValueError(f"{file} is truncated or damaged: {error}") from error


def _member(archive: np.lib.npyio.NpzFile, key: str) -> np.ndarray | bytes | None:
    try:
        return archive[key]
    except ValueError as error:
        if "allow_pickle" in str(error):
            return None
        raise


def _words(name: str) -> list[str]:
    """Splits a name into lower-case words: x_train, trainX and xtrain all give "x" and "train"."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    joined = (re.fullmatch(r"([xy]?)(train|test|val)([xy]?|images|labels|data)", word) for word in words)
    return [
        x
        for word, match in zip(words, joined, strict=True)
        for x in (match.groups() if match else [word])
        if x
    ]


def _split_of(name: str) -> str | None:
    return next((_SPLIT_WORDS[word] for word in reversed(_words(name)) if word in _SPLIT_WORDS), None)


def _find_images_and_labels(arrays: dict[str, np.ndarray | None]) -> SplitArrays | None:
    """Picks the images and the labels out of one split's arrays. None if no array looks like images."""
    numeric = {name: array for name, array in arrays.items() if array is not None}
    named_labels = [
        x for x in arrays if _LABEL_WORDS & set(_words(x)) and not {"name", "names"} & set(_words(x))
    ]
    image_keys = [x for x in numeric if numeric[x].ndim >= 3]
    image_keys = [x for x in image_keys if _IMAGE_WORDS & set(_words(x))] or image_keys
    if not image_keys:
        return None
    if len(image_keys) > 1:
        raise ValueError(
            f"several arrays could be the images: {_describe({x: arrays[x] for x in image_keys})}; "
            "name them x_train and x_test"
        )
    try:
        pixels = to_uint8_nchw(numeric[image_keys[0]])
    except ValueError as error:
        raise ValueError(f"{image_keys[0]}: {error}") from error

    unnamed = [x for x in numeric if _words(x)[-1:] == ["arr"] and numeric[x].shape[:1] == (len(pixels),)]
    candidates = [x for x in named_labels or unnamed if x != image_keys[0]]
    if len(candidates) > 1:
        log.warning("no labels: they could be any of %s", printable(", ".join(candidates)))
    if len(candidates) != 1:
        return pixels, None
    labels = arrays[candidates[0]]
    if labels is not None and labels.shape[:1] != (len(pixels),):
        raise ValueError(
            f"{image_keys[0]} has {len(pixels)} images, but {candidates[0]} has shape {labels.shape}"
        )
    if labels is None or (labels := _to_class_labels(labels)) is None:
        log.warning("no labels: %s is not one number or string for each image", printable(candidates[0]))
    return pixels, labels


def _to_class_labels(labels: np.ndarray) -> np.ndarray | None:
    """(N,), (N, 1) or one-hot (N, C) labels -> integers or strings (N,). None for anything else."""
    if math.prod(labels.shape[1:]) > 1:
        one_hot = labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()
        return labels.argmax(1) if one_hot else None
    labels = labels.reshape(-1)
    if labels.dtype.kind in "SU":
        return labels if labels.dtype.kind == "U" else np.char.decode(labels, "utf-8", "replace")
    integral = labels.dtype.kind in "buif" and np.isfinite(labels).all() and (labels % 1 == 0).all()
    return labels.astype(np.int64) if integral else None


def _describe(arrays: dict[str, np.ndarray | None]) -> str:
    pickled = "(pickled objects, which could run code and are not loaded)"
    shown = [f"{name} {pickled if array is None else array.shape}" for name, array in arrays.items()]
    return ", ".join(shown[:8]) + (", ..." if len(shown) > 8 else "") or "there are none"
