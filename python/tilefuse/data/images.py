"""A numbered set of images, wherever they are kept."""

import abc
import copy
import hashlib
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tilefuse.utils.printing import printable

log = logging.getLogger("tilefuse.data")


def spread(count: int, most: int) -> list[int]:
    """Up to `most` evenly spaced rows, the first and the last among them."""
    return np.linspace(0, count - 1, min(count, most)).astype(np.int64).tolist()


class UnreadableError(Exception):
    """One image is lost, and the others may be fine. The message is the reason."""


class Source(abc.ABC):
    def __init__(self, labels: Tensor | None = None, classes: list[str] | None = None) -> None:
        self._labels = labels
        self.classes = classes
        self.unreadable: dict[str, str] = {}

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def signature(self) -> bytes:
        """Cheap to find, and different for other data."""

    def labels(self) -> Tensor | None:
        return self._labels

    def name(self, row: int) -> str:
        return f"image {row}"

    def skip(self, row: int, reason: str) -> None:
        if (name := self.name(row)) not in self.unreadable:
            self.unreadable[name] = reason
            log.warning("skipping %s: %s", printable(name), printable(reason))


class InMemory(Source):
    """uint8 pixels (N, 1 or 3, H, W)."""

    def __init__(
        self, pixels: Tensor, labels: Tensor | None = None, classes: list[str] | None = None
    ) -> None:
        super().__init__(labels, classes)
        self.pixels = pixels

    def __len__(self) -> int:
        return len(self.pixels)

    def signature(self) -> bytes:
        sample = self.pixels[spread(len(self), 2 + 2**25 // self.pixels[0].numel())]
        return str(tuple(self.pixels.shape)).encode() + sample.numpy().tobytes()

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        pixels = self.pixels.index_select(0, rows).expand(-1, 3, -1, -1).contiguous()
        return pixels, torch.tensor(pixels.shape[2:]).repeat(len(rows), 1)


class Streamed(Source):
    """Images that are decoded one at a time, perhaps in another process."""

    draws_random_numbers = False
    square = False  # only each picture's central square is read
    channels = 3  # more where a sample is several aligned pictures, such as a clip's frames

    @abc.abstractmethod
    def read(self, row: int, side: int) -> tuple[np.ndarray, tuple[int, int]]:
        """uint8 (side, side, channels), and the original's height and width. Raises UnreadableError."""


class Images:
    """What `open_data` gives, and the batch functions take."""

    def __init__(self, source: Source, rows: Tensor | None = None) -> None:
        self._source = source
        self._rows = torch.arange(len(source)) if rows is None else rows

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"<{len(self)} images>"

    @property
    def labels(self) -> Tensor | None:
        """int64 (N,), or None if the images have no classes."""
        labels = self._source.labels()
        return None if labels is None else labels[self._rows]

    @property
    def classes(self) -> list[str] | None:
        """The name of each label."""
        return self._source.classes

    @property
    def unreadable(self) -> dict[str, str]:
        """Name -> reason, of the images skipped so far. A set and its subsets share it."""
        return self._source.unreadable

    def name(self, index: int) -> str:
        """The image's file, or else its number in the whole set."""
        return self._source.name(int(self._rows[index]))

    def subset(self, indices: Tensor | np.ndarray | Sequence[int]) -> "Images":
        """The images at `indices`, in that order, or where a mask is true. No pixel is copied."""
        chosen = torch.as_tensor(indices, device="cpu")
        if chosen.ndim != 1 or (len(chosen) and chosen.is_floating_point()):
            raise ValueError("indices must be a list of whole numbers, or a mask")
        return Images(self._source, self._rows[chosen if chosen.dtype == torch.bool else chosen.long()])

    def squares(self) -> "Images":
        """With each file cut to its central square, so that resizing it blurs both axes alike."""
        source = copy.copy(self._source)
        if isinstance(source, Streamed):
            source.square = True
        return Images(source, self._rows)

    def fingerprint(self) -> str:
        """Changes with the images' number, order and names, and with a sample of their contents."""
        return hashlib.sha256(self._source.signature() + self._rows.numpy().tobytes()).hexdigest()[:16]


class Data(NamedTuple):
    train: Images
    test: Images | None = None
