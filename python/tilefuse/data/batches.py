"""Batches of uint8 pixels (B, 3, H, W), with the original images' heights and widths (B, 2)."""

import contextlib
import itertools
import threading
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tilefuse.data.images import Images, InMemory
from tilefuse.data.prefetch import prefetch
from tilefuse.data.streaming import Request, stream
from tilefuse.data.transfer import Copy, Transfer
from tilefuse.utils.checks import check_integer


def steps_per_epoch(images: Images, batch_size: int) -> int:
    """The number of batches in an epoch of `training_batches`: `max(1, len(images) // batch_size)`.

    The incomplete last batch is dropped, as with a DataLoader's `drop_last=True`.

    Args:
        images: The training images.
        batch_size: The global batch size, over all processes.

    Example:
        >>> import torch
        >>> from tilefuse.data import open_data, steps_per_epoch
        >>> images = open_data(torch.rand(10, 3, 8, 8)).train
        >>> steps_per_epoch(images, 4), steps_per_epoch(images, 64)
        (2, 1)
    """
    check_integer("batch_size", batch_size, least=1)
    return max(1, len(images) // batch_size)


def training_batches(
    images: Images,
    batch_size: int,
    *,
    side: int,
    seed: int,
    start: int = 0,
    rank: int = 0,
    ranks: int = 1,
    workers: int | None = None,
    device: str | torch.device | None = None,
    with_indices: bool = False,
) -> Iterator[tuple[Tensor, ...]]:
    """An endless stream of batches, reshuffled every epoch.

    A batch depends only on `seed` and its step, so a run can resume at any step. An unreadable image is
    replaced by another one, which keeps every batch full.

    Args:
        images: The training images.
        batch_size: The global batch size, capped at `len(images)`. It is divided among the processes,
            whose local batch sizes differ by at most one.
        side: Files and Dataset items are resized to `side`×`side`, ignoring their aspect ratio. Images
            that are already in memory keep their size.
        seed: Seeds the shuffling and a Dataset's random transforms.
        start: The step of the first batch, from 0.
        rank: This process's rank.
        ranks: The world size.
        workers: The number of DataLoader workers, which does not affect the batches. By default, the
            cores per local process, up to 16, and none for very few images.
        device: If given, the batches arrive on this device, and a background thread joins, pins and copies
            the next two meanwhile. Files and Datasets need workers for that thread.
        with_indices: Also yield each image's index in `images`, (B,) on the CPU.

    Returns:
        An iterator of this rank's `(pixels, sizes)`: uint8 (B, 3, H, W), and each image's height and
        width before resizing, int64 (B, 2).

    Example:
        >>> import torch
        >>> from tilefuse.data import open_data, training_batches
        >>> images = open_data(torch.rand(10, 3, 8, 8)).train
        >>> batches = training_batches(images, 4, side=8, seed=0)
        >>> first, second = next(batches), next(batches)
        >>> first[0].shape, first[1].shape
        (torch.Size([4, 3, 8, 8]), torch.Size([4, 2]))
        >>> resumed = training_batches(images, 4, side=8, seed=0, start=1)
        >>> torch.equal(next(resumed)[0], second[0])
        True
    """
    _check(batch_size, side, workers)
    check_integer("start", start, least=0)
    if not 0 <= rank < ranks:
        raise ValueError(f"rank must be from 0 to ranks - 1; got rank {rank} and ranks {ranks}")
    size = min(batch_size, len(images))
    if size < ranks:
        raise ValueError(
            f"each of {ranks} ranks needs an image, but batch_size is {batch_size} "
            f"and there are {len(images)} images"
        )
    seed %= 2**64
    steps = steps_per_epoch(images, size)

    def requests() -> Iterator[Request]:
        for epoch in itertools.count(start // steps):
            order = np.random.default_rng([seed, epoch]).permutation(len(images))
            for step in range(max(0, start - epoch * steps), steps):
                local_indices = np.array_split(order[step * size : (step + 1) * size], ranks)[rank]
                yield Request(local_indices, (seed, epoch))

    device = None if device is None else torch.device(device)
    batches = _load(images, requests(), side, -(-size // ranks), workers, device, replace_unreadable=True)
    return (batch if with_indices else batch[:2] for batch in batches)


def ordered_batches(
    images: Images, batch_size: int, *, side: int, workers: int | None = None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """One pass over the images, in order. Unreadable images are skipped.

    Args:
        images: The images to read.
        batch_size: The largest batch. The last one, and any with unreadable images, are smaller.
        side: As in `training_batches`.
        workers: As in `training_batches`.

    Returns:
        An iterator of `(pixels, sizes, indices)`: uint8 (B, 3, H, W), each image's height and width
        before resizing (B, 2), and its index in `images` (B,).

    Example:
        >>> import torch
        >>> from tilefuse.data import open_data, ordered_batches
        >>> images = open_data(torch.rand(5, 3, 8, 8)).train
        >>> [indices.tolist() for _, _, indices in ordered_batches(images, 2, side=8)]
        [[0, 1], [2, 3], [4]]
    """
    _check(batch_size, side, workers)
    order = np.arange(len(images))
    requests = (
        Request(order[offset : offset + batch_size], (0, 0)) for offset in range(0, len(order), batch_size)
    )
    return _load(
        images, requests, side, min(batch_size, len(images)), workers, None, replace_unreadable=False
    )


def _check(batch_size: int, side: int, workers: int | None) -> None:
    check_integer("batch_size", batch_size, least=1)
    check_integer("side", side, least=1)
    if workers is not None:
        check_integer("workers", workers, least=0)


def _load(
    images: Images,
    requests: Iterator[Request],
    side: int,
    size: int,
    workers: int | None,
    device: torch.device | None,
    *,
    replace_unreadable: bool,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    source = images._source
    if isinstance(source, InMemory):
        yield from _take(source, images._rows, requests, device)
    elif len(images):
        yield from stream(
            images, requests, side, size, workers, device, replace_unreadable=replace_unreadable
        )


def _take(
    source: InMemory, rows: Tensor, requests: Iterator[Request], device: torch.device | None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    transfer = Transfer(device)

    def start(request: Request) -> tuple[Copy, Tensor]:
        indices = torch.from_numpy(request.indices)
        pixels, sizes = source.take(rows[indices])
        return transfer.start([pixels], sizes), indices

    batches = (start(request) for request in requests)
    if transfer.device.type != "cpu":  # on a CPU, a thread would only take a core from the step
        batches = prefetch(batches, threading.Event())
    with contextlib.closing(batches):
        for copy, indices in batches:
            yield *copy.wait(), indices
