"""Images and labels that are held in memory, and NumPy's files of them."""

import math
import re
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError

import numpy as np
import torch

from tilefuse.data.images import Data, Images, InMemory, log
from tilefuse.data.pixels import planes
from tilefuse.utils.printing import printable

_IMAGE_WORDS = {"x", "image", "images", "img", "imgs", "data", "pixels"}
_LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
_PARTS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation"), "val"
)
_MOST_CLASSES = 100_000  # a larger label is an identifier, and no place in a list of classes

Part = tuple[np.ndarray, np.ndarray | None]  # `planes`, and the labels (N,)


def in_memory(parts: list[Part], classes: list[str] | None = None) -> Data:
    """The training part and perhaps the test part, with one numbering of their labels."""
    labelled = [labels for _, labels in parts if labels is not None]
    values = np.unique(np.concatenate(labelled)) if labelled else np.arange(0)
    if labelled and values.dtype.kind in "iu" and values[0] >= 0 and values[-1] < _MOST_CLASSES:
        values = np.arange(max(int(values[-1]) + 1, len(classes or ())))
    names = classes or [str(value) for value in values]

    def images(pixels: np.ndarray, labels: np.ndarray | None) -> Images:
        if labels is None:
            return Images(InMemory(torch.from_numpy(pixels)))
        numbers = torch.from_numpy(np.searchsorted(values, labels.astype(values.dtype)))
        return Images(InMemory(torch.from_numpy(pixels), numbers, names))

    return Data(*(images(*part) for part in parts))


def open_numpy(place: Path, files: list[Path]) -> Data:
    """One file, or a folder's. Then a file's name counts as part of its arrays' names."""
    arrays: dict[str, np.ndarray | None] = {}
    for file in files:
        for key, array in _load(file).items():
            arrays["/".join(filter(None, (file.stem, key))) if len(files) > 1 else key or file.stem] = array
    try:
        groups = {
            part: {x: arrays[x] for x in arrays if _part_of(x) == part}
            for part in (None, "train", "test", "val")
        }
        train = _pair(groups["train"]) or _pair(groups[None])
        test = _pair(groups["test"]) or _pair(groups["val"])
        if not (parts := [part for part in (train, test) if part]):
            raise ValueError(f"no array has the shape of images, such as (N, H, W, C): {_listing(arrays)}")
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error
    return in_memory(parts)


def _load(file: Path) -> dict[str, np.ndarray | None]:
    """None stands for an array of Python objects, which is never loaded."""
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
    """x_train, trainX and xtrain all have the words x and train."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    joined = (re.fullmatch(r"([xy]?)(train|test|val)([xy]?|images|labels|data)", word) for word in words)
    return [
        x
        for word, match in zip(words, joined, strict=True)
        for x in (match.groups() if match else [word])
        if x
    ]


def _part_of(name: str) -> str | None:
    return next((_PARTS[word] for word in reversed(_words(name)) if word in _PARTS), None)


def _pair(arrays: dict[str, np.ndarray | None]) -> Part | None:
    """The images among the arrays of one part, and their labels."""
    numeric = {name: array for name, array in arrays.items() if array is not None}
    named_labels = [
        x for x in arrays if _LABEL_WORDS & set(_words(x)) and not {"name", "names"} & set(_words(x))
    ]
    stacks = [x for x in numeric if numeric[x].ndim >= 3]
    stacks = [x for x in stacks if _IMAGE_WORDS & set(_words(x))] or stacks
    if not stacks:
        return None
    if len(stacks) > 1:
        raise ValueError(
            f"several arrays could be the images: {_listing({x: arrays[x] for x in stacks})}; "
            "name them x_train and x_test"
        )
    try:
        pixels = planes(numeric[stacks[0]])
    except ValueError as error:
        raise ValueError(f"{stacks[0]}: {error}") from error

    unnamed = [x for x in numeric if _words(x)[-1:] == ["arr"] and numeric[x].shape[:1] == (len(pixels),)]
    candidates = [x for x in named_labels or unnamed if x != stacks[0]]
    if len(candidates) > 1:
        log.warning("no labels: they could be any of %s", printable(", ".join(candidates)))
    if len(candidates) != 1:
        return pixels, None
    labels = arrays[candidates[0]]
    if labels is not None and labels.shape[:1] != (len(pixels),):
        raise ValueError(
            f"{stacks[0]} has {len(pixels)} images, but {candidates[0]} has shape {labels.shape}"
        )
    if labels is None or (labels := _one_class_each(labels)) is None:
        log.warning("no labels: %s is not one number or string for each image", printable(candidates[0]))
    return pixels, labels


def _one_class_each(labels: np.ndarray) -> np.ndarray | None:
    if math.prod(labels.shape[1:]) > 1:
        one_hot = labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()
        return labels.argmax(1) if one_hot else None
    labels = labels.reshape(-1)
    if labels.dtype.kind in "SU":
        return labels if labels.dtype.kind == "U" else np.char.decode(labels, "utf-8", "replace")
    whole = labels.dtype.kind in "buif" and np.isfinite(labels).all() and (labels % 1 == 0).all()
    return labels.astype(np.int64) if whole else None


def _listing(arrays: dict[str, np.ndarray | None]) -> str:
    pickled = "(pickled objects, which could run code and are not loaded)"
    shown = [f"{name} {pickled if array is None else array.shape}" for name, array in arrays.items()]
    return ", ".join(shown[:8]) + (", ..." if len(shown) > 8 else "") or "there are none"
