"""Decoding ahead of the training step, in DataLoader workers."""

import contextlib
import math
import os
import random
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from tilefuse.data.images import Images, Streamed, UnreadableError
from tilefuse.utils.printing import printable

# Workers share each batch in pieces of this many images. With a whole batch each, a large batch would be
# held twice for every worker.
_PIECE = 32


class Request(NamedTuple):
    indices: np.ndarray
    entropy: tuple[int, int]  # with an index, seeds all that is random about reading that image
    ends_batch: bool = True


class _Piece(NamedTuple):
    pixels: Tensor
    sizes: list[tuple[int, int]]
    indices: list[int]
    skipped: dict[int, str]
    refusal: str | None  # an exception would reach the user wrapped in the worker's traceback
    ends_batch: bool


def stream(
    images: Images, requests: Iterator[Request], side: int, size: int, workers: int | None, *, fill: bool
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The pixels, sizes and indices of each request of up to `size` images."""
    if workers is None:
        workers = _default_workers(len(images), fill)
    loader = DataLoader(
        _Reader(images, side, fill),
        batch_size=None,
        sampler=_in_pieces(requests),
        num_workers=workers,
        collate_fn=_unchanged,
        worker_init_fn=_leave_signals_to_parent,
        prefetch_factor=1 + math.ceil(size / _PIECE / workers) if workers else None,
        generator=torch.Generator(),  # or else the loader draws from the global one
    )
    held: list[_Piece] = []
    any_read = False
    arriving = iter(loader)
    try:
        for piece in arriving:
            for row, reason in piece.skipped.items():
                images._source.skip(row, reason)
            if piece.refusal:
                raise ValueError(piece.refusal)
            held.append(piece)
            if piece.ends_batch:
                pieces, held = held, []
                if indices := [index for part in pieces for index in part.indices]:
                    any_read = True
                    sizes = torch.tensor([size for part in pieces for size in part.sizes])
                    yield torch.cat([part.pixels for part in pieces]), sizes, torch.tensor(indices)
    finally:
        del arriving  # stops the workers now, even if a traceback keeps this frame
    if not any_read:
        raise ValueError(_nothing_readable(len(images)))


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    """Restores the global generators, which a Dataset's transforms may draw from."""
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])


def seed_generators(*entropy: int) -> None:
    seeds = np.random.SeedSequence(entropy).generate_state(3).tolist()
    torch.default_generator.manual_seed(seeds[0])
    random.seed(seeds[1])
    np.random.seed(seeds[2])


class _Reader(Dataset[_Piece]):
    def __init__(self, images: Images, side: int, fill: bool) -> None:
        self.source = cast(Streamed, images._source)
        self.rows = images._rows.numpy()
        self.side = side
        self.fill = fill

    def __getitem__(self, request: Request) -> _Piece:
        pixels = np.empty((len(request.indices), self.source.channels, self.side, self.side), np.uint8)
        sizes: list[tuple[int, int]] = []
        indices: list[int] = []
        skipped: dict[int, str] = {}
        refusal = None
        try:
            with generators_kept() if self.source.draws_random_numbers else contextlib.nullcontext():
                for index in request.indices.tolist():
                    if found := self._read(index, request.entropy, skipped):
                        pixels[len(indices)] = found[0].transpose(2, 0, 1)
                        sizes.append(found[1])
                        indices.append(index)
        except ValueError as error:
            refusal = str(error) or repr(error)
        filled = torch.from_numpy(pixels[: len(indices)])
        return _Piece(filled, sizes, indices, skipped, refusal, request.ends_batch)

    def _read(
        self, index: int, entropy: tuple[int, int], skipped: dict[int, str]
    ) -> tuple[np.ndarray, tuple[int, int]] | None:
        if self.source.draws_random_numbers:
            seed_generators(*entropy, index)
        for candidate in self._candidates(index, entropy):
            row = int(self.rows[candidate])
            if row not in skipped:
                try:
                    return self.source.read(row, self.side)
                except UnreadableError as error:
                    skipped[row] = str(error)
        if self.fill:
            name, reason = self.source.name(row), skipped[row]
            raise ValueError(f"{_nothing_readable(len(self.rows))}; {printable(f'{name}: {reason}')}")
        return None

    def _candidates(self, index: int, entropy: tuple[int, int]) -> Iterator[int]:
        """The image, and then its stand-ins: every image once, in a scattered order."""
        yield index
        if self.fill:
            count = len(self.rows)
            first, stride = np.random.default_rng([*entropy, index, 1]).integers(count, size=2).tolist()
            while math.gcd(stride, count) != 1:
                stride += 1
            yield from ((first + turn * stride) % count for turn in range(count))


def _nothing_readable(count: int) -> str:
    return f"none of the {count} images can be read"


def _in_pieces(requests: Iterator[Request]) -> Iterator[Request]:
    for indices, entropy, _ in requests:
        for at in range(0, len(indices), _PIECE):
            yield Request(indices[at : at + _PIECE], entropy, at + _PIECE >= len(indices))


def _default_workers(count: int, endless: bool) -> int:
    """This rank's share of the cores, unless there is too little to do."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    share = max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return min(share, 16, count // (_PIECE if endless else 4 * _PIECE))


def _unchanged(piece: Any) -> Any:
    return piece


def _leave_signals_to_parent(_: int) -> None:
    """Ctrl-C and torchrun signal a whole process group, and the parent may still want to finish its step."""
    os.setpgrp()
    sys.excepthook = lambda *_: None  # called when the parent is interrupted while taking over a tensor
