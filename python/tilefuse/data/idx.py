"""IDX files, the format of MNIST and its variants."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

from tilefuse.data.arrays import SplitArrays, in_memory
from tilefuse.data.images import Data
from tilefuse.data.pixels import to_uint8_nchw

IMAGES_FILE = re.compile(r"(.*)images[-._]idx[34][-._]ubyte(\.gz)?", re.IGNORECASE)
_LABELS_FILE = re.compile(r"(.*)labels[-._]idx[12][-._](?:ubyte|int)(\.gz)?", re.IGNORECASE)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def open_idx_folder(files: list[Path]) -> Data:
    images = _by_prefix(IMAGES_FILE, files)
    test = [prefix for prefix in images if re.search("t10k|test", prefix)]
    train = [prefix for prefix in images if prefix not in test]
    if len(train) > 1 or len(test) > 1:
        names = ", ".join(file.name for file in images.values())
        raise ValueError(f"{files[0].parent} holds several IDX sets ({names}); give each its own folder")
    return in_memory([_read_split(images[prefix], files) for prefix in train + test])


def open_idx_file(file: Path) -> Data:
    return in_memory([_read_split(file, sorted(file.parent.iterdir()))])


def _by_prefix(pattern: re.Pattern[str], files: list[Path]) -> dict[str, Path]:
    """Matching files by their name's prefix. The plain file wins over its .gz copy."""
    matches = ((pattern.fullmatch(file.name), file) for file in sorted(files, reverse=True))
    return {match[1].lower(): file for match, file in matches if match}


def _read_split(file: Path, siblings: list[Path]) -> SplitArrays:
    values = _read(file)
    try:
        pixels = to_uint8_nchw(values)
    except ValueError as error:
        raise ValueError(f"{file} does not hold images: {error}") from error
    match = IMAGES_FILE.fullmatch(file.name)
    labels_file = _by_prefix(_LABELS_FILE, siblings).get(match[1].lower()) if match else None
    if labels_file is None:
        return pixels, None
    labels = _read(labels_file)
    if labels.shape[:1] != (len(pixels),) or labels.ndim > 2 or not labels.size:
        raise ValueError(f"{file} has {len(pixels)} images, but {labels_file.name} has shape {labels.shape}")
    return pixels, labels.reshape(len(labels), -1)[:, 0].astype(np.int64)  # QMNIST has more columns


def _read(file: Path) -> np.ndarray:
    content = file.read_bytes()
    if content.startswith(b"\x1f\x8b"):  # by content: browsers may decompress a download but keep ".gz"
        try:
            content = gzip.decompress(content)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{file} is truncated or damaged: {error}") from error
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in _TYPES or not 1 <= content[3] <= 4:
        found = f"it starts with {content[:4]!r}, which is no IDX magic number" if content else "it is empty"
        raise ValueError(f"{file} is not an IDX file: {found}")
    dtype, header = np.dtype(_TYPES[content[2]]), 4 + 4 * content[3]
    if len(content) < header:
        raise ValueError(f"{file} is truncated: it ends within its header")
    shape = tuple(np.frombuffer(content, ">u4", content[3], 4).tolist())
    if len(content) != (expected := header + math.prod(shape) * dtype.itemsize):
        problem = "is truncated" if len(content) < expected else "is too long"
        raise ValueError(
            f"{file} {problem}: the shape {shape} takes {expected} bytes, and it has {len(content)}"
        )
    return np.frombuffer(content, dtype, offset=header).reshape(shape)
