"""Decodes streamed images ahead of the training step, in DataLoader workers."""

import contextlib
import math
import os
import random
import signal
import sys
import threading
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from tilefuse.data.images import Images, Streamed, UnreadableError
from tilefuse.data.prefetch import prefetch
from tilefuse.data.transfer import Copy, Transfer
from tilefuse.utils.errors import WorkerDiedError
from tilefuse.utils.printing import printable

# Workers decode a batch together, in chunks of this many images. With one whole batch per task,
# prefetching would hold two batches for every worker.
_CHUNK_SIZE = 32


class Request(NamedTuple):
    """The images of one batch, or of one chunk of it."""

    indices: np.ndarray
    entropy: tuple[int, int]  # (seed, epoch); with an image's index, it seeds the reading of that image
    ends_batch: bool = True


class _Chunk(NamedTuple):
    pixels: Tensor
    sizes: list[tuple[int, int]]
    indices: list[int]
    skipped: dict[int, str]
    error_message: str | None  # returned, since a raised error would be wrapped in the worker's traceback
    ends_batch: bool


class _Batch(NamedTuple):
    copy: Copy | None  # of the pixels and the sizes; None if there are none
    indices: list[int]
    skipped: dict[int, str]
    error_message: str | None


def stream(
    images: Images,
    requests: Iterator[Request],
    side: int,
    size: int,
    workers: int | None,
    device: torch.device | None,
    *,
    replace_unreadable: bool,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yields (pixels, sizes, indices) for each request of up to `size` images. Indices stay on the CPU."""
    if workers is None and (workers := cast(Streamed, images._source).workers) is None:
        workers = _default_workers(len(images), replace_unreadable)
    reader = _Reader(images, side, replace_unreadable)
    # Without workers, a whole batch needs no joining. But a chunk tries an unreadable image only once, so
    # random sources keep the same chunks, and with them the same random numbers.
    chunked = workers or reader.source.draws_random_numbers
    loader = DataLoader(
        reader,
        batch_size=None,
        sampler=_split_into_chunks(requests) if chunked else requests,
        num_workers=workers,
        collate_fn=_identity,
        worker_init_fn=_leave_signals_to_parent,
        prefetch_factor=1 + math.ceil(size / _CHUNK_SIZE / workers) if workers else None,
        generator=torch.Generator(),  # keeps the loader from consuming the global RNG
    )
    transfer, stop = Transfer(device), threading.Event()
    batches = _load_batches(loader, transfer, stop)
    # Reading in this process sets the global RNGs and the warning filters, so it gets no thread.
    if workers and device is not None:
        batches = prefetch(batches, stop)
    any_read = False
    with contextlib.ExitStack() as stack, contextlib.closing(batches):
        for number, batch in enumerate(batches):
            if workers and not number:  # the loader has just set its handler
                stack.enter_context(_without_sigchld_handler())
            for row, reason in batch.skipped.items():
                images._source.skip(row, reason)
            if batch.error_message:
                raise ValueError(batch.error_message)
            if batch.copy is not None:
                any_read = True
                yield *batch.copy.wait(), torch.tensor(batch.indices)
    if not any_read:
        raise ValueError(_nothing_readable(len(images)))


def _load_batches(
    loader: DataLoader[_Chunk], transfer: Transfer, stop: threading.Event
) -> Generator[_Batch, None, None]:
    chunks: list[_Chunk] = []
    iterator = iter(loader)
    try:
        for chunk in iterator:
            if stop.is_set():
                return
            chunks.append(chunk)
            if chunk.ends_batch or chunk.error_message:
                batch, chunks = _join(chunks, transfer), []
                yield batch
    except RuntimeError as error:
        if str(error).startswith("DataLoader worker (pid"):
            raise WorkerDiedError(WorkerDiedError.CAUSE) from error
        raise
    except (ConnectionError, EOFError, FileNotFoundError) as error:
        # A chunk is fetched through its worker's socket. An error raised in the worker says so.
        if loader.num_workers and "DataLoader worker" not in str(error):
            raise WorkerDiedError(WorkerDiedError.CAUSE) from error
        raise
    finally:
        del iterator  # stops the workers now, even if a traceback keeps this frame


@contextlib.contextmanager
def _without_sigchld_handler() -> Iterator[None]:
    """A DataLoader's handler raises wherever the main thread is, even halfway through an optimizer's step.

    Without it, the loader notices a dead worker when it next waits for a batch.
    """
    handler: Any = None
    with contextlib.suppress(ValueError):  # only the main thread has handlers
        if getattr(signal.getsignal(signal.SIGCHLD), "__module__", "").startswith("torch."):
            handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield
    finally:
        if handler:
            with contextlib.suppress(ValueError):  # the garbage collector may close a stream on any thread
                signal.signal(signal.SIGCHLD, handler)


def _join(chunks: list[_Chunk], transfer: Transfer) -> _Batch:
    sizes = [size for x in chunks for size in x.sizes]
    return _Batch(
        transfer.start([x.pixels for x in chunks], torch.tensor(sizes)) if sizes else None,
        [index for x in chunks for index in x.indices],
        {row: reason for x in chunks for row, reason in x.skipped.items()},
        chunks[-1].error_message,
    )


@contextlib.contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Restores the global RNGs of torch, `random` and NumPy, which a Dataset's transforms may use."""
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])


def seed_global_rngs(*entropy: int) -> None:
    seeds = np.random.SeedSequence(entropy).generate_state(3).tolist()
    torch.default_generator.manual_seed(seeds[0])
    random.seed(seeds[1])
    np.random.seed(seeds[2])


class _Reader(Dataset[_Chunk]):
    def __init__(self, images: Images, side: int, replace_unreadable: bool) -> None:
        self.source = cast(Streamed, images._source)
        self.rows = images._rows.numpy()
        self.side = side
        self.replace_unreadable = replace_unreadable

    def __getitem__(self, request: Request) -> _Chunk:
        pixels = np.empty((len(request.indices), self.source.channels, self.side, self.side), np.uint8)
        sizes: list[tuple[int, int]] = []
        indices: list[int] = []
        skipped: dict[int, str] = {}
        error_message = None
        try:
            with preserve_rng_state() if self.source.draws_random_numbers else contextlib.nullcontext():
                for index in request.indices.tolist():
                    if found := self._read(index, request.entropy, skipped):
                        image, size, read_index = found
                        pixels[len(indices)] = image.transpose(2, 0, 1)
                        sizes.append(size)
                        indices.append(read_index)
        except ValueError as error:
            error_message = str(error) or repr(error)
        filled = torch.from_numpy(pixels[: len(indices)])
        return _Chunk(filled, sizes, indices, skipped, error_message, request.ends_batch)

    def _read(
        self, index: int, entropy: tuple[int, int], skipped: dict[int, str]
    ) -> tuple[np.ndarray, tuple[int, int], int] | None:
        """The pixels, the original size and the index of this image, or of its replacement."""
        if self.source.draws_random_numbers:
            seed_global_rngs(*entropy, index)
        for candidate in self._candidates(index, entropy):
            row = int(self.rows[candidate])
            if row not in skipped:
                try:
                    return *self.source.read(row, self.side), candidate
                except UnreadableError as error:
                    skipped[row] = str(error)
        if self.replace_unreadable:
            name, reason = self.source.name(row), skipped[row]
            raise ValueError(f"{_nothing_readable(len(self.rows))}; {printable(f'{name}: {reason}')}")
        return None

    def _candidates(self, index: int, entropy: tuple[int, int]) -> Iterator[int]:
        """Yields `index`, then its replacements: every image once, in a pseudo-random order."""
        yield index
        if self.replace_unreadable:
            count = len(self.rows)
            first, stride = np.random.default_rng([*entropy, index, 1]).integers(count, size=2).tolist()
            while math.gcd(stride, count) != 1:
                stride += 1
            yield from ((first + step * stride) % count for step in range(count))


def _nothing_readable(count: int) -> str:
    return f"none of the {count} images can be read"


def _split_into_chunks(requests: Iterator[Request]) -> Iterator[Request]:
    for indices, entropy, _ in requests:
        for offset in range(0, len(indices), _CHUNK_SIZE):
            yield Request(
                indices[offset : offset + _CHUNK_SIZE], entropy, offset + _CHUNK_SIZE >= len(indices)
            )


def _default_workers(count: int, endless: bool) -> int:
    """The cores per local process, up to 16, and fewer for a small data set."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    local_cores = max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return min(local_cores, 16, count // (_CHUNK_SIZE if endless else 4 * _CHUNK_SIZE))


def _identity(chunk: Any) -> Any:
    return chunk


def _leave_signals_to_parent(_: int) -> None:
    """Leaves the process group, so that Ctrl-C and torchrun signal only the parent.

    The parent may still need the workers to finish its step.
    """
    os.setpgrp()
    sys.excepthook = lambda *_: None  # silences the error if the parent is interrupted mid-transfer
