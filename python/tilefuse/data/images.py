"""`Images`, an indexed set of images, and the sources that can back it."""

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


def evenly_spaced(count: int, limit: int) -> list[int]:
    """Up to `limit` evenly spaced indices from 0 to count - 1, both ends included."""
    return np.linspace(0, count - 1, min(count, limit)).astype(np.int64).tolist()


def random_indices(count: int, limit: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))[:limit]


class UnreadableError(Exception):
    """One image cannot be read and may be skipped. The message gives the reason."""


class Source(abc.ABC):
    """The storage behind an `Images`. A `row` is an index into the source."""

    def __init__(self, labels: Tensor | None = None, classes: list[str] | None = None) -> None:
        self._labels = labels
        self.classes = classes
        self.unreadable: dict[str, str] = {}

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def signature(self) -> bytes:
        """Bytes that identify the data, and are cheap to compute."""

    def labels(self) -> Tensor | None:
        return self._labels

    def name(self, row: int) -> str:
        return f"image {row}"

    def labels_at(self, rows: Tensor) -> Tensor | None:
        """The labels of some rows, without reading the others."""
        labels = self.labels()
        return None if labels is None else labels[rows]

    def short_name(self, row: int) -> str:
        """The name within the data set, such as a path relative to its folder."""
        return self.name(row)

    def skip(self, row: int, reason: str) -> None:
        """Records an unreadable image, and logs it the first time."""
        self.skip_named(self.name(row), reason)

    def skip_named(self, name: str, reason: str) -> None:
        if name not in self.unreadable:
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
        sample = self.pixels[evenly_spaced(len(self), 2 + 2**25 // self.pixels[0].numel())]
        return str(tuple(self.pixels.shape)).encode() + sample.numpy().tobytes()

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        pixels = self.pixels.index_select(0, rows).expand(-1, 3, -1, -1).contiguous()
        return pixels, torch.tensor(pixels.shape[2:]).repeat(len(rows), 1)


class Streamed(Source):
    """Images that are decoded one at a time, perhaps in another process."""

    draws_random_numbers = False
    square = False  # whether to centre-crop each image to a square before resizing
    workers: int | None = None  # for a pass that is given no number of its own
    channels = 3  # more if a sample stacks aligned images, such as a clip's frames

    @abc.abstractmethod
    def read(self, row: int, side: int) -> tuple[np.ndarray, tuple[int, int]]:
        """Returns uint8 (side, side, channels) and the original (H, W), or raises UnreadableError."""


class Images:
    """An indexed set of N images with optional labels, in memory or read on demand.

    Get one from `open_data`, and read its pixels with `training_batches` or `ordered_batches`.

    Example:
        >>> import torch
        >>> from torch.utils.data import TensorDataset
        >>> from tilefuse.data import open_data
        >>> images = open_data(TensorDataset(torch.rand(4, 3, 8, 8), torch.tensor([0, 1, 1, 0]))).train
        >>> images.labels
        tensor([0, 1, 1, 0])
        >>> ones = images.subset(images.labels == 1)
        >>> len(ones), ones.name(0)
        (2, 'item 1')
    """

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
    def are_plain(self) -> bool:
        """Whether each is one RGB image, and not a clip or an RGB-D pair."""
        return not isinstance(self._source, Streamed) or self._source.channels == 3

    @property
    def classes(self) -> list[str] | None:
        """The class names, indexed by label, or None if they are unknown."""
        return self._source.classes

    @property
    def unreadable(self) -> dict[str, str]:
        """The images skipped so far, as name -> reason. Subsets use the same dict as their parent."""
        return self._source.unreadable

    def name(self, index: int) -> str:
        """The image's path, or else a name with its index in the full set, such as "image 7"."""
        return self._source.name(int(self._rows[index]))

    def own_labels(self) -> Tensor | None:
        """`labels`, but a subset of a Dataset reads only its own items to find them."""
        return self._source.labels_at(self._rows)

    def short_name(self, index: int) -> str:
        """`name`, but a path is relative to the data's folder."""
        return self._source.short_name(int(self._rows[index]))

    def subset(self, indices: Tensor | np.ndarray | Sequence[int]) -> "Images":
        """Selects images by a list of indices or by a boolean mask (N,). No pixels are copied."""
        chosen = torch.as_tensor(indices, device="cpu")
        if chosen.ndim != 1 or (len(chosen) and chosen.is_floating_point()):
            raise ValueError("indices must be a list of whole numbers, or a mask")
        return Images(self._source, self._rows[chosen if chosen.dtype == torch.bool else chosen.long()])

    def squares(self) -> "Images":
        """The same images, with streamed ones centre-cropped to a square before they are resized."""
        source = copy.copy(self._source)
        if isinstance(source, Streamed):
            source.square = True
        return Images(source, self._rows)

    def with_workers(self, workers: int | None) -> "Images":
        """The same images, which this many processes decode by default."""
        source = copy.copy(self._source)
        if isinstance(source, Streamed):
            source.workers = workers
        return Images(source, self._rows)

    def fingerprint(self) -> str:
        """A hash of the images' count, order and names and a sample of their contents, as 16 hex digits."""
        return hashlib.sha256(self._source.signature() + self._rows.numpy().tobytes()).hexdigest()[:16]


class Data(NamedTuple):
    """The train and test splits that `open_data` returns.

    Attributes:
        train: The training images, or all the images if the source has no splits.
        test: The test images, or None.

    Example:
        >>> import torch
        >>> from tilefuse.data import Data, open_data
        >>> images = open_data(torch.rand(10, 3, 8, 8)).train
        >>> Data(train=images.subset(range(8)), test=images.subset([8, 9]))
        Data(train=<8 images>, test=<2 images>)
    """

    train: Images
    test: Images | None = None
