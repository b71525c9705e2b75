"""Batches of uint8 pixels (B, 3, H, W), with the originals' heights and widths (B, 2)."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tilefuse.data.images import Images, InMemory
from tilefuse.data.streaming import Request, stream
from tilefuse.utils.checks import check_integer


def steps_per_epoch(images: Images, batch_size: int) -> int:
    """Whole batches in one pass. The images left over differ from epoch to epoch."""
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
) -> Iterator[tuple[Tensor, Tensor]]:
    """This rank's share of batch `start`, `start + 1`, ... without end, shuffled anew every epoch.

    A batch depends on `seed` and its number alone. It holds `batch_size` images over all ranks, or all the
    images if they are fewer, and the ranks' shares differ by one at most. Another image stands in for an
    unreadable one. Files and a Dataset's items are squeezed onto side×side; arrays keep their size.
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
                share = np.array_split(order[step * size : (step + 1) * size], ranks)[rank]
                yield Request(share, (seed, epoch))

    batches = _load(images, requests(), side, -(-size // ranks), workers, fill=True)
    return ((pixels, sizes) for pixels, sizes, _ in batches)


def ordered_batches(
    images: Images, batch_size: int, *, side: int, workers: int | None = None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """One pass in order, with each image's index in `images`. Unreadable ones are left out."""
    _check(batch_size, side, workers)
    order = np.arange(len(images))
    requests = (Request(order[at : at + batch_size], (0, 0)) for at in range(0, len(order), batch_size))
    return _load(images, requests, side, min(batch_size, len(images)), workers, fill=False)


def _check(batch_size: int, side: int, workers: int | None) -> None:
    check_integer("batch_size", batch_size, least=1)
    check_integer("side", side, least=1)
    if workers is not None:
        check_integer("workers", workers, least=0)


def _load(
    images: Images, requests: Iterator[Request], side: int, size: int, workers: int | None, *, fill: bool
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    source = images._source
    if isinstance(source, InMemory):
        for request in requests:
            indices = torch.from_numpy(request.indices)
            yield *source.take(images._rows[indices]), indices
    elif len(images):
        yield from stream(images, requests, side, size, workers, fill=fill)
