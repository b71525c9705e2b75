"""Keeps decoded pixels in a memory-mapped file, for later epochs, other ranks and later runs.

The file is one record for each image, and zeros where none is written yet. A record is 64-bit words: a
checksum, a hash of its files' stamp, the original height and width, then the pixels (C, side, side). There
are no locks and no syncs: a record that is torn or stale fails its check, and is decoded again.
"""

import errno
import hashlib
import mmap
import os
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from tilefuse.data.folders import Files
from tilefuse.data.images import Images, InMemory, Streamed, log
from tilefuse.data.pixels import error_text
from tilefuse.utils.printing import printable

_VERSION = 1  # raise it when the records or the decoded pixels change
_HEADER_WORDS = 4
_BLOCK_WORDS = 64  # 512 bytes, the least that a disk writes


def with_cache(images: Images, side: int, folder: Path, say: Callable[[str], None]) -> Images:
    """The same images, read at `side` through a file in `folder`. Says its size, then reserves its space.

    Images that are not plain files are returned as they are. Raises ValueError if the file cannot be made.
    """
    source = images._source
    if isinstance(source, InMemory):
        say("The cache is not used: these images are in memory already.")
        return images
    if not isinstance(source, Files):
        say("The cache is not used: it serves image files, and not shards, Datasets or video.")
        return images
    cached = Cached(source, np.unique(images._rows.numpy()), side, folder)
    path, size = cached.file.path, cached.file.size
    say(
        f"The cache of {len(cached.rows):,} images at {side} pixels takes {_format_bytes(size)}: "
        f"{printable(path)}"
    )
    try:
        _reserve(path, size)
        cached.file.open()
    except OSError as error:
        raise ValueError(f"cannot keep a cache in {printable(folder)}: {error_text(error)}") from error
    return Images(cached, images._rows)


class Cached(Streamed):
    """`files`, with a record for each of the sorted `rows`."""

    def __init__(self, files: Files, rows: np.ndarray, side: int, folder: Path) -> None:
        super().__init__(classes=files.classes)
        self.files, self.rows, self.side = files, rows, side
        self.channels, self.unreadable = files.channels, files.unreadable
        self._words = _HEADER_WORDS + -(-self.channels * side * side // 8)
        key = hashlib.sha256(ascii((_VERSION, side, files.cache_key(rows.tolist()))).encode()).hexdigest()
        path = folder.expanduser().absolute() / f"tilefuse-{key[:16]}.cache"
        self.file = _MappedFile(path, 8 * self._words * len(rows))

    def __len__(self) -> int:
        return len(self.files)

    def name(self, row: int) -> str:
        return self.files.name(row)

    def labels(self) -> Tensor | None:
        return self.files.labels()

    def signature(self) -> bytes:
        return self.files.signature()

    def read(self, row: int, side: int) -> tuple[np.ndarray, tuple[int, int]]:
        if side != self.side:
            return self.files.read(row, side)
        # Taken before decoding, so that a file that changes meanwhile leaves a stale record.
        stamp = int.from_bytes(hashlib.blake2b(ascii(self.files.stamp(row)).encode(), digest_size=8).digest())
        offset = 8 * self._words * int(self.rows.searchsorted(row))
        record = np.frombuffer(self.file.read(offset, 8 * self._words), np.uint64)
        if int(record[1]) != stamp or int(record[0]) != _checksum(record[1:]):
            pixels, size = self.files.read(row, side)
            record = np.zeros(self._words, np.uint64)
            record[1:_HEADER_WORDS] = stamp, *size
            self._pixels(record)[...] = pixels.transpose(2, 0, 1)
            record[0] = _checksum(record[1:])
            self.file.write(offset, record.data)
        return self._pixels(record).transpose(1, 2, 0), (int(record[2]), int(record[3]))

    def _pixels(self, record: np.ndarray) -> np.ndarray:
        return np.ndarray((self.channels, self.side, self.side), np.uint8, record.data, 8 * _HEADER_WORDS)


class _MappedFile:
    """Read through a mapping, and written with pwrite, for which a full disk is an error and not SIGBUS.

    If the file fails once a run has begun, the run goes on by decoding.
    """

    def __init__(self, path: Path, size: int) -> None:
        self.path, self.size = path, size
        self._mapping: mmap.mmap | None = None
        self._failed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.size)  # a worker that is not forked maps the file for itself

    def open(self) -> None:
        with self.path.open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), self.size, access=mmap.ACCESS_READ)
        self._mapping.madvise(mmap.MADV_RANDOM)  # the next record read is not the next in the file

    def read(self, offset: int, length: int) -> bytes:
        """A copy, which no other process can change once it is checked. Zeros if there is nothing to read."""
        if self._mapping is None and not self._failed:
            try:
                self.open()
            except (OSError, ValueError) as error:  # ValueError if it is too short
                self._fail(error)
        # Reading beyond the end of a file that has been cut short would be SIGBUS.
        if self._mapping is None or self._mapping.size() < offset + length:
            return bytes(length)
        before = offset % mmap.PAGESIZE
        self._mapping.madvise(mmap.MADV_WILLNEED, offset - before, before + length)  # one request to the disk
        return self._mapping[offset : offset + length]

    def write(self, offset: int, content: memoryview) -> None:
        if self._failed:
            return
        try:
            with self.path.open("r+b", buffering=0) as file:
                os.pwrite(file.fileno(), content, offset)
        except OSError as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._failed = True
        log.warning("no longer adding to the cache %s: %s", printable(self.path), error_text(error))


def _checksum(words: np.ndarray) -> int:
    """The CRC of the blocks' sums. A CRC of every byte would take longer than the rest of a read."""
    return zlib.crc32(np.add.reduceat(words, np.arange(0, len(words), _BLOCK_WORDS)).data)


def _reserve(path: Path, size: int) -> None:
    """Grows the file to `size` bytes and keeps what it holds. Several processes may do so at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Measured before the file, or what another process reserves in between would be counted twice.
    free = shutil.disk_usage(path.parent).free
    with path.open("ab") as file:
        status = os.fstat(file.fileno())
        if status.st_size >= size:
            return
        try:
            if size - 512 * status.st_blocks > free:
                raise OSError(
                    errno.ENOSPC,
                    f"it needs {_format_bytes(size)}, and the disk has {_format_bytes(free)} free. "
                    "Make room, choose another folder, or train without a cache",
                )
            _allocate(file.fileno(), size)
        except OSError:
            if status.st_size == 0:  # it held nothing, and a failed allocation may have filled the disk
                path.unlink(missing_ok=True)
            raise


def _allocate(descriptor: int, size: int) -> None:
    """Reserves the blocks where the system can. macOS and ZFS cannot, and get a sparse file."""
    if hasattr(os, "posix_fallocate"):
        try:
            return os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise
    os.ftruncate(descriptor, size)


def _format_bytes(count: int) -> str:
    scale, unit = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / scale:,.1f} {unit}"
