"""A running top-k in registers, on keys that order the matches.

A key is an int64: the score as a sortable int32 in the upper half, and the inverted index in the lower half.
So the greater key is the better match, the lower index wins a tie, and a NaN beats every number.

A pass over the scores finds up to MAX_K matches. A further pass finds the best below the last key of the one
before. Each split of the scores writes a partial top-k, and `torch.topk` merges the partials.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.launch import Settings, Table, block_size, ceil_div, launch
from tilefuse.kernels.tiles import Matrix, block_range, to_int64

MAX_K = 64
INT32_MAX = tl.constexpr(2**31 - 1)  # a NaN's sortable score, and more than any index
MASKED = tl.constexpr(-(2**31) + 1)  # a sortable score below that of -inf

_UNPACK = Table(Settings(4, 1, BLOCK=512))


def in_passes(
    like: Tensor, rows: int, splits: int, k: int, run_pass: Callable[[Tensor | None, Tensor, int], None]
) -> Tensor:
    """The keys (rows, k), best first.

    `run_pass(previous, partials, slots)` fills `partials` (rows, splits, n), with room for `slots` keys a row
    in its registers. `previous` holds the keys of the pass before, and is None in the first.
    """
    passes: list[Tensor] = []
    slots = block_size(min(k, MAX_K), MAX_K, minimum=8)
    for found in range(0, k, MAX_K):
        count = min(k - found, MAX_K)
        partials = like.new_empty(rows, splits, count, dtype=torch.int64)
        run_pass(passes[-1] if passes else None, partials, slots)
        keys = partials.flatten(1)
        passes.append(keys if splits * count == 1 else keys.topk(count).values)
    return passes[0] if len(passes) == 1 else torch.cat(passes, 1)


def scores_and_indices(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Unpacks contiguous keys."""
    scores, indices = keys.new_empty(keys.shape, dtype=torch.float32), keys.new_empty(keys.shape)
    count = keys.numel()
    launch(_unpack_kernel, lambda s: (ceil_div(count, s["BLOCK"]),), _UNPACK, keys, scores, indices, count)
    return scores, indices


@triton.jit
def _sortable(scores: tl.tensor) -> tl.tensor:
    """int32 in the order of the scores. Both zeros are 0."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(scores == scores, tl.where(bits < 0, -(bits & INT32_MAX), bits), INT32_MAX)


@triton.jit
def _pack(sortable: tl.tensor, indices: tl.tensor) -> tl.tensor:
    return (to_int64(sortable) << 32) | to_int64(indices ^ INT32_MAX)


@triton.jit
def _halves(keys: tl.tensor) -> Any:
    return (keys >> 32).to(tl.int32), keys.to(tl.int32) ^ INT32_MAX


@triton.jit
def unpack(keys: tl.tensor) -> Any:
    """The scores, the indices, and which keys are matches. A row with too few candidates has empty keys."""
    sortable, indices = _halves(keys)
    magnitudes = tl.abs(sortable).to(tl.float32, bitcast=True)
    return tl.where(sortable < 0, -magnitudes, magnitudes), indices, sortable != MASKED


@triton.jit
def empty_keys(in_bounds: tl.tensor, partials: Matrix, SLOTS: tl.constexpr) -> tl.tensor:
    """The keys (rows, SLOTS) before any score.

    Empty slots differ, so that only one of them is the worst. Unused slots and rows out of bounds get the
    greatest key, so that nothing replaces them.
    """
    slots = tl.arange(0, SLOTS)[None, :]
    used = in_bounds[:, None] & (slots < partials.columns)
    return _pack(tl.where(used, MASKED, INT32_MAX), tl.where(used, slots, 0))


@triton.jit
def last_keys(previous: Matrix, rows: tl.tensor) -> tl.tensor:
    """The worst key (rows, 1) of the pass before."""
    pointers = previous.data + to_int64(rows) * previous.row_stride + (previous.columns - 1)
    return tl.load(pointers, mask=rows < previous.rows, other=0)[:, None]


@triton.jit
def update_keys(
    best: tl.tensor, scores: tl.tensor, indices: tl.tensor, mask: tl.tensor, below: tl.tensor
) -> tl.tensor:
    """`best`, unsorted, after a tile of scores. Only scores within `mask` count, and keys under `below`.

    Each round moves each row's best score into its worst slot, until no score is better than that slot. After
    the first few tiles, most need one round or none. `below` may be None.
    """
    sortable = _sortable(scores)
    if below is not None:
        last_score, last_index = _halves(below)
        mask = mask & ((sortable < last_score) | ((sortable == last_score) & (indices[None, :] > last_index)))
    sortable = tl.where(mask, sortable, MASKED)
    row_max, worst = tl.max(sortable, 1), tl.min(best, 1)
    active = (row_max >= (worst >> 32)) & (row_max != MASKED)
    while tl.max(active.to(tl.int32), 0) > 0:
        index = tl.min(tl.where(sortable == row_max[:, None], indices[None, :], INT32_MAX), 1)
        key = _pack(row_max, index)
        active &= key > worst
        best = tl.where(active[:, None] & (best == worst[:, None]), key[:, None], best)
        sortable = tl.where(indices[None, :] == index[:, None], MASKED, sortable)
        row_max, worst = tl.max(sortable, 1), tl.min(best, 1)
        active &= (row_max >= (worst >> 32)) & (row_max != MASKED)
    return best


@triton.jit
def store_keys(
    partials: Matrix, rows: tl.tensor, in_bounds: tl.tensor, split: tl.tensor, best: tl.tensor
) -> None:
    """`partials[rows, split] = best`."""
    slots = tl.arange(0, best.shape[1])[None, :]
    offsets = to_int64(rows)[:, None] * partials.batch_stride + split * partials.row_stride + slots
    tl.store(partials.data + offsets, best, mask=in_bounds[:, None] & (slots < partials.columns))


@triton.jit
def _unpack_kernel(
    keys: tl.tensor, scores: tl.tensor, indices: tl.tensor, count: int, BLOCK: tl.constexpr
) -> None:
    offsets = block_range(to_int64(tl.program_id(0)), BLOCK)
    score, index, _ = unpack(tl.load(keys + offsets, mask=offsets < count, other=0))
    tl.store(scores + offsets, score, mask=offsets < count)
    tl.store(indices + offsets, to_int64(index), mask=offsets < count)
