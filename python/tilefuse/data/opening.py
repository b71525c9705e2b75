"""`open_data`: detects the format of a path or an object, and calls its reader."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from tilefuse.data import cifar, idx
from tilefuse.data.arrays import in_memory, open_numpy
from tilefuse.data.datasets import DatasetItems, as_array
from tilefuse.data.folders import Files, is_image, list_files, open_folder
from tilefuse.data.images import Data, Images, InMemory, Streamed, UnreadableError, evenly_spaced, log
from tilefuse.data.joining import join
from tilefuse.data.lists import read_paths
from tilefuse.data.pixels import enable_heic, error_text, to_uint8_nchw
from tilefuse.data.shards import open_shards
from tilefuse.data.splits import choose_splits
from tilefuse.data.streaming import preserve_rng_state
from tilefuse.utils.printing import printable

_ARCHIVE = re.compile(r"\.(zip|tar|tgz|7z|rar|tar\.\w+|(bin|np[yz])\.gz)\Z", re.IGNORECASE)
_NUMPY = (".npy", ".npz")
_SHARDS = (".tar", ".parquet")
_HUB = "hf://datasets/"
_KINDS = (
    "a folder of images, a .txt list of them, tar or parquet shards, CIFAR's binary batches, IDX files, "
    "or a .npz or .npy file"
)


def open_data(source: Any) -> Data:
    """Opens images for training or evaluation, detecting their format.

    Args:
        source: One of:

            - a folder of images, with optional class subfolders and `train/` and `test/` or `val/` splits;
            - a `.txt` file with an image's path on each line;
            - tar shards in WebDataset's layout or parquet files: one, or their folder;
            - a Hugging Face data set: "hf://datasets/OWNER/NAME", a saved one's folder, or a `DatasetDict`;
            - a list of any of the paths above;
            - CIFAR's binary batches, IDX files such as MNIST's, or `.npz` and `.npy` files;
            - a tensor or array (N, H, W), (N, H, W, C) or (N, C, H, W), of integers from 0 to 255 or
              floats from 0 to 1;
            - a map-style Dataset of images, `(image, label)` pairs, or dicts with those keys;
            - an `Images` or a `Data`, which is passed through.

    Returns:
        The `train` images and the `test` images, which are None if the source has no test split.

    Raises:
        ValueError: If the source is damaged, ambiguous or of an unknown format. Pickles are never loaded.

    Example:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> from tilefuse.data import open_data
        >>> for folder in ("pets/train/cat", "pets/train/dog", "pets/test/dog"):
        ...     Path(folder).mkdir(parents=True)
        ...     Image.new("RGB", (40, 30), "orange").save(f"{folder}/0.jpg")
        >>> train, test = open_data("pets")
        >>> train.classes, train.labels, test.labels
        (['cat', 'dog'], tensor([0, 1]), tensor([1]))
    """
    if isinstance(source, Data):
        return source
    if isinstance(source, Images):
        return Data(source)
    if isinstance(source, Tensor | np.ndarray):
        return in_memory([(to_uint8_nchw(as_array(source)), None)])
    if paths := _paths(source):
        data = _open_paths(paths, with_splits=True)
        _warn_if_dark(data.train)
        return data
    if type(source).__name__ == "DatasetDict":
        return _open_dataset(source, with_splits=True)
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


def open_everything(source: Any) -> dict[str, Images]:
    """All images of a source, whatever their split, by the prefix that tells their names apart."""
    if paths := _paths(source):
        data = _open_paths(paths, with_splits=False)
    elif type(source).__name__ == "DatasetDict":
        data = _open_dataset(source, with_splits=False)
    else:
        data = open_data(source)
    return {"": data.train} if data.test is None else {"train/": data.train, "test/": data.test}


def source_name(source: Any) -> str | list[str]:
    """How a run records its data."""
    names = [x if x.startswith(_HUB) else os.path.abspath(os.path.expanduser(x)) for x in _paths(source)]
    return names[0] if len(names) == 1 else names or type(source).__name__


def _paths(source: Any) -> list[str]:
    """Empty unless the source is a path or a list of paths."""
    items = source if isinstance(source, list | tuple) else [source]
    return list(map(os.fspath, items)) if all(isinstance(x, str | os.PathLike) for x in items) else []


def _open_paths(paths: list[str], with_splits: bool) -> Data:
    if "" in paths:
        raise ValueError(f"the path is empty; give {_KINDS}")
    try:
        if len(paths) > 1 and all(x.lower().endswith(_SHARDS) and os.path.isfile(x) for x in paths):
            # Together, so that their names give the splits and a damaged one is skipped.
            root = os.path.commonpath([os.path.dirname(os.path.abspath(x)) for x in paths])
            names = list(dict.fromkeys(os.path.relpath(x, root) for x in paths))
            return _open_shards(Path(root), names, with_splits)
        parts = [
            _open_dataset(x.removeprefix(_HUB), with_splits)
            if x.startswith(_HUB)
            else _open_path(Path(os.path.expanduser(x)), with_splits)
            for x in dict.fromkeys(paths)
        ]
        tests = [part.test for part in parts if part.test is not None]
        return Data(join([part.train for part in parts]), join(tests) if tests else None)
    except OSError as error:
        where = error.filename or paths[0]
        raise ValueError(printable(f"cannot read {where}: {error_text(error)}")) from error
    except ValueError as error:
        raise ValueError(printable(error)) from error


def _open_dataset(source: Any, with_splits: bool) -> Data:
    from tilefuse.data.arrow import load_splits, open_splits

    tables, folder = load_splits(source), str(source) if isinstance(source, str | Path) else ""
    return _open_parts(list(tables), lambda names: open_splits(tables, names, folder), source, with_splits)


def _open_shards(root: Path, names: list[str], with_splits: bool) -> Data:
    # img2dataset writes each tar's metadata to a parquet file of the same name.
    tars = {name[:-4] for name in names if name.lower().endswith(".tar")}
    names = [name for name in names if name.removesuffix(".parquet") not in tars]
    if 0 < len(tars) < len(names):
        raise ValueError(f"{root} holds both tar and parquet files; give a folder with one kind")
    read = open_shards
    if names[0].lower().endswith(".parquet"):
        from tilefuse.data.arrow import open_parquet as read
    return _open_parts(names, lambda split: read(root, split), root, with_splits)


def _open_parts(
    names: list[str], read: Callable[[list[str]], Images], where: object, with_splits: bool
) -> Data:
    data = choose_splits(names, read) if with_splits else Data(read(names))
    _require_readable(data.train, where)
    return data


def _open_files(root: Path, names: list[str], where: Path, with_splits: bool) -> Data:
    if 2 * sum(name.lower().endswith((".heic", ".heif")) for name in names) > len(names):
        enable_heic()  # or most of the images would be skipped
    data = open_folder(root, names) if with_splits else Data(Images(Files(root, names)))
    _require_readable(data.train, where)
    return data


def _is_images_and_labels(source: Any) -> bool:
    """Whether `source` is an (images, labels) pair: an image would not be 1-D."""
    return isinstance(source, tuple | list) and len(source) == 2 and getattr(source[1], "ndim", None) == 1


def _require_readable(images: Images, where: object) -> Images:
    """Raises ValueError unless some image can be read. It stops at the first one that can."""
    source = images._source
    assert isinstance(source, Streamed)
    first_error = None
    with preserve_rng_state():
        for row in range(len(source)):
            try:
                source.read(row, 8)
                return images
            except UnreadableError as error:
                first_error = first_error or printable(f"{source.name(row)}: {error}")
    raise ValueError(f"none of the {len(source)} images in {where} can be read; {first_error}")


def _warn_if_dark(images: Images) -> None:
    source, rows, maxima = images._source, evenly_spaced(len(images), 8), [0]
    if isinstance(source, InMemory):
        maxima.append(int(source.pixels[rows].max()))
    elif isinstance(source, Streamed):
        for row in rows:
            with contextlib.suppress(UnreadableError):
                maxima.append(int(source.read(row, 64)[0].max()))
    if 0 < max(maxima) < 32:
        log.warning(
            "a sample of the images is no brighter than %d of 255; if they are 12-bit or depth images, "
            "scale them to their type's full range",
            max(maxima),
        )


def _open_path(path: Path, with_splits: bool) -> Data:
    if (path / "dataset_dict.json").is_file() or all(
        (path / x).is_file() for x in ("state.json", "dataset_info.json")
    ):
        return _open_dataset(path, with_splits)
    if path.is_dir():
        return _open_directory(path, with_splits)
    path.stat()
    name = path.name.lower()
    if not path.is_file():
        raise ValueError(f"{path} is neither a file nor a folder")
    if name.endswith(_NUMPY):
        return open_numpy(path, [path])
    if name.endswith(".txt"):
        names = read_paths(path)
        if all(x.lower().endswith(_SHARDS) for x in names):
            return _open_shards(path.parent, names, with_splits)
        return _open_files(path.parent, names, path, with_splits)
    if name.endswith(_SHARDS):
        return _open_shards(path.parent, [path.name], with_splits)
    if _ARCHIVE.search(name):
        raise ValueError(f"{path} is an archive; unpack it and give the folder")
    if re.search(r"ubyte|\.idx\d?(\.gz)?\Z", name):
        return idx.open_idx_file(path)
    if name.endswith(".bin"):
        return cifar.open_cifar([path], [])
    if cifar.is_pickled(path):
        raise ValueError(f"{path} {cifar.PICKLE_ERROR}")
    if is_image(name):
        raise ValueError(f"{path} is one image; give the folder that holds the images")
    raise ValueError(f"{path} is not {_KINDS}")


def _open_directory(root: Path, with_splits: bool) -> Data:
    names = list_files(root)
    image_names = [name for name in names if is_image(name)]
    others = [root / name for name in names if not is_image(name)]

    batches = [x for x in others if cifar.TRAIN_FILE.fullmatch(x.name)]
    if image_names:  # other programs write a train.bin too
        batches = [x for x in batches if x.name.lower() != "train.bin" or x.with_name("test.bin").exists()]
    folders = sorted(
        {_dataset_folder(x) for x in (*batches, *(x for x in others if idx.IMAGES_FILE.fullmatch(x.name)))}
    )
    if folders:
        # An image next to the binary files is ignored as a preview. One elsewhere is a second data set.
        folders += [(root / x).parent for x in image_names if (root / x).parent != folders[0]][:1]
        if len(folders) > 1:
            raise ValueError(f"{root} holds several data sets, as in {folders[0]} and {folders[1]}; give one")
        siblings = [x for x in others if _dataset_folder(x) == folders[0]]
        return cifar.open_cifar(batches, siblings) if batches else idx.open_idx_folder(siblings)
    shards = [name for name in names if name.lower().endswith(_SHARDS)]
    if image_names:
        if len(shards) >= len(image_names):
            log.warning(
                "using the images in %s, and not its shards; for those, give a .txt list of them",
                printable(root),
            )
        return _open_files(root, image_names, root, with_splits)
    if pickled := next(filter(cifar.is_pickled, others), None):
        raise ValueError(f"{pickled.parent} {cifar.PICKLE_ERROR}")
    if arrays := [x for x in others if x.suffix.lower() in _NUMPY]:
        if len(arrays) > 8 or len({x.parent for x in arrays}) > 1:
            raise ValueError(f"{root} holds {len(arrays)} NumPy files; give one that holds all the images")
        return open_numpy(root, arrays)
    if shards:
        return _open_shards(root, shards, with_splits)
    if archive := next((x for x in others if _ARCHIVE.search(x.name)), None):
        raise ValueError(f"{root} holds no images, but the archive {archive.name}; unpack it first")
    found = f"only files such as {others[0].name}" if others else "nor any other visible file"
    raise ValueError(f"{root} holds no images, {found}; give {_KINDS}")


def _dataset_folder(file: Path) -> Path:
    """The data set folder of a file. Some tools unpack each IDX file into a subfolder of the same name."""
    return file.parent.parent if file.parent.name.lower().endswith("ubyte") else file.parent
