"""Finds what kind of data a path or an object is."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from tilefuse.data import cifar, idx
from tilefuse.data.arrays import in_memory, open_numpy
from tilefuse.data.datasets import DatasetItems, as_array
from tilefuse.data.folders import is_image, list_files, open_folder
from tilefuse.data.images import Data, Images, InMemory, Streamed, UnreadableError, log, spread
from tilefuse.data.pixels import planes, reason_of
from tilefuse.data.streaming import generators_kept
from tilefuse.utils.printing import printable

_ARCHIVE = re.compile(r"\.(zip|tar|tgz|7z|rar|tar\.\w+|(bin|np[yz])\.gz)\Z", re.IGNORECASE)
_NUMPY = (".npy", ".npz")
_KINDS = "a folder of images, CIFAR's binary batches, IDX files, or a .npz or .npy file"


def open_data(source: Any) -> Data:
    """The training images, and the test images if there are any. A ValueError says why not.

    Args:
        source: a path, a map-style Dataset, a tensor or array of images, or an `Images` or a `Data`.
    """
    if isinstance(source, Data):
        return source
    if isinstance(source, Images):
        return Data(source)
    if isinstance(source, Tensor | np.ndarray):
        return in_memory([(planes(as_array(source)), None)])
    if isinstance(source, str | os.PathLike):
        if source == "":
            raise ValueError(f"the path is empty; give {_KINDS}")
        try:
            data = _open_path(Path(os.path.expanduser(source)))
            _warn_if_dark(data.train)
            return data
        except OSError as error:
            place = error.filename or source
            raise ValueError(printable(f"cannot read {place}: {reason_of(error)}")) from error
        except ValueError as error:
            raise ValueError(printable(error)) from error
    if isinstance(source, IterableDataset):
        raise ValueError(
            "an IterableDataset cannot be shuffled or resumed exactly; "
            "give a Dataset with __getitem__ and __len__, or list(dataset) if it fits in memory"
        )
    if isinstance(source, dict) or not (hasattr(source, "__getitem__") and hasattr(source, "__len__")):
        kind = type(source).__name__
        raise ValueError(
            f"data must be a path, a tensor, or a Dataset with __getitem__ and __len__; got {kind}"
        )
    if _is_images_and_labels(source):
        raise ValueError("give images and their labels as one Dataset: TensorDataset(images, labels)")
    if len(source) == 0:
        raise ValueError("the Dataset is empty")
    return Data(_require_readable(Images(DatasetItems(source)), "the Dataset"))


def _is_images_and_labels(source: Any) -> bool:
    """The second of two images would have more than one dimension."""
    return isinstance(source, tuple | list) and len(source) == 2 and getattr(source[1], "ndim", None) == 1


def _require_readable(images: Images, place: object) -> Images:
    """Reads up to the first good image, so that hopeless data is refused before any work."""
    source = images._source
    assert isinstance(source, Streamed)
    first = None
    with generators_kept():
        for row in range(len(source)):
            try:
                source.read(row, 8)
                return images
            except UnreadableError as error:
                first = first or printable(f"{source.name(row)}: {error}")
    raise ValueError(f"none of the {len(source)} images in {place} can be read; {first}")


def _warn_if_dark(images: Images) -> None:
    source, rows, peaks = images._source, spread(len(images), 8), [0]
    if isinstance(source, InMemory):
        peaks.append(int(source.pixels[rows].max()))
    elif isinstance(source, Streamed):
        for row in rows:
            with contextlib.suppress(UnreadableError):
                peaks.append(int(source.read(row, 64)[0].max()))
    if 0 < max(peaks) < 32:
        log.warning(
            "a sample of the images is no brighter than %d of 255; if they are 12-bit or depth images, "
            "scale them to their type's full range",
            max(peaks),
        )


def _open_path(path: Path) -> Data:
    if path.is_dir():
        return _open_directory(path)
    path.stat()
    name = path.name.lower()
    if not path.is_file():
        raise ValueError(f"{path} is neither a file nor a folder")
    if name.endswith(_NUMPY):
        return open_numpy(path, [path])
    if _ARCHIVE.search(name):
        raise ValueError(f"{path} is an archive; unpack it and give the folder")
    if re.search(r"ubyte|\.idx\d?(\.gz)?\Z", name):
        return idx.open_idx_file(path)
    if name.endswith(".bin"):
        return cifar.open_cifar([path], [])
    if cifar.is_pickled(path):
        raise ValueError(f"{path} {cifar.PICKLED}")
    if is_image(name):
        raise ValueError(f"{path} is one image; give the folder that holds the images")
    raise ValueError(f"{path} is not {_KINDS}")


def _open_directory(root: Path) -> Data:
    names = list_files(root)
    pictures = [name for name in names if is_image(name)]
    others = [root / name for name in names if not is_image(name)]

    batches = [x for x in others if cifar.TRAIN_FILE.fullmatch(x.name)]
    if pictures:  # other programs write a train.bin too
        batches = [x for x in batches if x.name.lower() != "train.bin" or x.with_name("test.bin").exists()]
    homes = sorted({_home(x) for x in (*batches, *(x for x in others if idx.IMAGES_FILE.fullmatch(x.name)))})
    if homes:
        # A preview beside the batches is a stray file, but images elsewhere may be what is meant.
        homes += [(root / x).parent for x in pictures if (root / x).parent != homes[0]][:1]
        if len(homes) > 1:
            raise ValueError(f"{root} holds several data sets, as in {homes[0]} and {homes[1]}; give one")
        beside = [x for x in others if _home(x) == homes[0]]
        return cifar.open_cifar(batches, beside) if batches else idx.open_idx_folder(beside)
    if pictures:
        data = open_folder(root, pictures)
        _require_readable(data.train, root)
        return data
    if pickled := next(filter(cifar.is_pickled, others), None):
        raise ValueError(f"{pickled.parent} {cifar.PICKLED}")
    if arrays := [x for x in others if x.suffix.lower() in _NUMPY]:
        if len(arrays) > 8 or len({x.parent for x in arrays}) > 1:
            raise ValueError(f"{root} holds {len(arrays)} NumPy files; give one that holds all the images")
        return open_numpy(root, arrays)
    if archive := next((x for x in others if _ARCHIVE.search(x.name)), None):
        raise ValueError(f"{root} holds no images, but the archive {archive.name}; unpack it first")
    found = f"only files such as {others[0].name}" if others else "nor any other visible file"
    raise ValueError(f"{root} holds no images, {found}; give {_KINDS}")


def _home(file: Path) -> Path:
    """The folder of a data set's file. Some tools unpack each IDX file into a folder of its own name."""
    return file.parent.parent if file.parent.name.lower().endswith("ubyte") else file.parent
