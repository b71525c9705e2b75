"""The binary version of CIFAR-10 and CIFAR-100: records of one or two label bytes and three 32×32 planes."""

import re
from pathlib import Path

import numpy as np

from tilefuse.data.arrays import SplitArrays, in_memory
from tilefuse.data.images import Data

TRAIN_FILE = re.compile(r"data_batch_\d+\.bin|train\.bin", re.IGNORECASE)
_TEST_FILES = ("test_batch.bin", "test.bin")
_PIXELS = 3 * 32 * 32
PICKLE_ERROR = (
    "is CIFAR's Python version, whose pickles could run code when loaded; "
    "use the binary version (cifar-10-binary.tar.gz or cifar-100-binary.tar.gz), unpacked"
)


def is_pickled(file: Path) -> bool:
    if not re.fullmatch(r"data_batch_\d+|test_batch|train|test", file.name) or not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.read(1) == b"\x80"


def open_cifar(train: list[Path], siblings: list[Path]) -> Data:
    """Reads the `train` files, and the test file if it is among their `siblings`."""
    is_cifar100 = train[0].name.lower() in ("train.bin", "test.bin")
    test = [file for file in siblings if file.name.lower() == _TEST_FILES[is_cifar100]]
    splits = [_read(files, is_cifar100) for files in (train, test) if files]
    return in_memory(splits, _class_names(train[0].parent, is_cifar100))


def _read(files: list[Path], is_cifar100: bool) -> SplitArrays:
    header, classes = (2, 100) if is_cifar100 else (1, 10)  # CIFAR-100's second label is the fine one
    pixels, labels = [], []
    for file in files:
        length, record = file.stat().st_size, header + _PIXELS
        if length == 0 or length % record:
            raise ValueError(
                f"{file} is truncated, or not a binary CIFAR-{classes} file: "
                f"it has {length} bytes, and each image takes {record}"
            )
        records = np.fromfile(file, np.uint8).reshape(-1, record)
        labels.append(records[:, header - 1])
        if (highest := labels[-1].max()) >= classes:
            raise ValueError(f"{file} is not a binary CIFAR-{classes} file: it has the label {highest}")
        pixels.append(records[:, header:].reshape(-1, 3, 32, 32))
    return np.concatenate(pixels), np.concatenate(labels)


def _class_names(folder: Path, is_cifar100: bool) -> list[str]:
    wanted, count = ("fine_label_names.txt", 100) if is_cifar100 else ("batches.meta.txt", 10)
    file = next((x for x in folder.iterdir() if x.name.lower() == wanted), None)
    if file is None:
        return [str(number) for number in range(count)]
    lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    names = [name for line in lines if (name := line.strip())]
    if len(names) != count or not all(name.isprintable() for name in names):
        raise ValueError(f"{file} must be UTF-8 text that names {count} classes, one a line")
    return names
