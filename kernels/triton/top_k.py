"""`(anchors @ candidates.T).topk(k)`, with each anchor's best so far in registers and no matrix in memory.

A match is one int64 key: its score's rank among the floats above, and its index, inverted, below. So the
greater key is the better match, the lower index wins a tie, and a NaN beats every number. A pass finds up to
MOST_KEPT matches; a further pass finds the best below the last key of the one before.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.launch import Settings, Table, block_size, ceil_div, launch
from tilefuse.kernels.softmax_tiles import product_step, products
from tilefuse.kernels.splits import check_counts, split_count, split_range
from tilefuse.kernels.tiles import Matrix, block_range, matrix, optional_matrix, to_int64

MOST_KEPT = 64
_LAST = tl.constexpr(2**31 - 1)  # the rank of a NaN, and more than any index
_NO_MATCH = tl.constexpr(-(2**31) + 1)  # a rank below that of -inf
_PATCH_HEIGHT = tl.constexpr(8)

# Without maxnreg, ptxas spills a register to fit one more program on a multiprocessor.
_FLOAT32 = Table(Settings(8, 2, ROWS=64, STREAM=32, maxnreg=128))
_EVERYWHERE = Table(
    Settings(4, 3, ROWS=64, STREAM=64, maxnreg=255), sm_90=Settings(8, 3, ROWS=128, STREAM=128)
)
_NEARBY = Table(Settings(4, 3, ROWS=64, STREAM=64))  # a larger patch has more scores outside each window
_UNPACK = Table(Settings(4, 1, BLOCK=512))


class Window(NamedTuple):
    """The anchors are a frame's positions in row-major order, and the candidates those of several frames."""

    height: int
    width: int
    radius: int


def best_keys(
    anchors: Tensor,
    candidates: Tensor,
    k: int,
    own_start: int = -1,
    window: Window | None = None,
    **constants: Any,
) -> Tensor:
    """The keys (anchors, k), best first. Where an anchor has fewer candidates, `unpack` says so.

    Unless `own_start` is negative, anchor i passes over candidate own_start + i.
    """
    count, width = anchors.shape
    check_counts(queries=count, candidates=len(candidates))
    table = _FLOAT32 if anchors.dtype == torch.float32 else _NEARBY if window else _EVERYWHERE
    blocks, steps = _tile_counts(table.on(anchors.device), count, len(candidates), window)
    # Every split finds a best k of its own, which is slowest at first: keep them few and long.
    splits = split_count(ceil_div(steps, 2), blocks, anchors.device, resident=4 if window else 2)
    passes: list[Tensor] = []
    for found in range(0, k, MOST_KEPT):
        kept = min(k - found, MOST_KEPT)
        partials = anchors.new_empty(count, splits, kept, dtype=torch.int64)
        launch(
            _select_kernel,
            lambda settings: (_tile_counts(settings, count, len(candidates), window)[0], splits),
            table,
            matrix(anchors),
            matrix(candidates),
            window,
            None if own_start < 0 else own_start,
            optional_matrix(passes[-1] if passes else None),
            matrix(partials),
            KEPT=block_size(min(k, MOST_KEPT), MOST_KEPT, least=8),
            WIDTH=min(product_step(anchors.dtype, width), 64),
            **constants,
        )
        passes.append(partials.flatten(1).topk(kept).values)
    return passes[0] if len(passes) == 1 else torch.cat(passes, 1)


def scores_and_indices(keys: Tensor) -> tuple[Tensor, Tensor]:
    """What contiguous keys hold."""
    scores, indices = keys.new_empty(keys.shape, dtype=torch.float32), keys.new_empty(keys.shape)
    count = keys.numel()
    launch(_unpack_kernel, lambda s: (ceil_div(count, s["BLOCK"]),), _UNPACK, keys, scores, indices, count)
    return scores, indices


def _tile_counts(settings: dict[str, Any], anchors: int, candidates: int, window: Window | None) -> Any:
    """The number of blocks of anchors, and the most tiles of candidates that one of them meets."""
    if window is None:
        return ceil_div(anchors, settings["ROWS"]), ceil_div(candidates, settings["STREAM"])
    height, width, radius = window
    tall = _PATCH_HEIGHT.value
    broad, step = settings["ROWS"] // tall, settings["STREAM"] // tall
    steps = ceil_div(min(tall + 2 * radius, height), tall) * ceil_div(min(broad + 2 * radius, width), step)
    return ceil_div(height, tall) * ceil_div(width, broad), candidates // anchors * steps


@triton.jit
def _ranks(scores: tl.tensor) -> tl.tensor:
    """Integers in the order of the scores. Both zeros are 0."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(scores == scores, tl.where(bits < 0, -(bits & _LAST), bits), _LAST)


@triton.jit
def _pack(ranks: tl.tensor, indices: tl.tensor) -> tl.tensor:
    return (to_int64(ranks) << 32) | to_int64(indices ^ _LAST)


@triton.jit
def _halves(keys: tl.tensor) -> Any:
    return (keys >> 32).to(tl.int32), keys.to(tl.int32) ^ _LAST


@triton.jit
def unpack(keys: tl.tensor) -> Any:
    """The scores, the indices, and which keys are matches at all."""
    ranks, indices = _halves(keys)
    magnitudes = tl.abs(ranks).to(tl.float32, bitcast=True)
    return tl.where(ranks < 0, -magnitudes, magnitudes), indices, ranks != _NO_MATCH


@triton.jit
def _admit(best: tl.tensor, ranks: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """`best`, in no order, after a tile: each row's best score replaces its worst key until none is better.

    Once many candidates are past, most tiles need one round or none.
    """
    top, worst = tl.max(ranks, 1), tl.min(best, 1)
    hopeful = (top >= (worst >> 32)) & (top != _NO_MATCH)
    while tl.max(hopeful.to(tl.int32), 0) > 0:
        index = tl.min(tl.where(ranks == top[:, None], indices[None, :], _LAST), 1)
        key = _pack(top, index)
        hopeful &= key > worst
        best = tl.where(hopeful[:, None] & (best == worst[:, None]), key[:, None], best)
        ranks = tl.where(indices[None, :] == index[:, None], _NO_MATCH, ranks)
        top, worst = tl.max(ranks, 1), tl.min(best, 1)
        hopeful &= (top >= (worst >> 32)) & (top != _NO_MATCH)
    return best


@triton.jit
def _patch(window: Window, frame: tl.tensor, top: tl.tensor, left: tl.tensor, SIZE: tl.constexpr) -> Any:
    """The indices, rows and columns of a patch's positions. Those outside the frame have the index _LAST."""
    places = tl.arange(0, SIZE)
    y, x = top + places // (SIZE // _PATCH_HEIGHT), left + places % (SIZE // _PATCH_HEIGHT)
    indices = (frame * window.height + y) * window.width + x
    return tl.where((y < window.height) & (x < window.width), indices, _LAST), y, x


@triton.jit
def _reach(start: tl.tensor, LENGTH: tl.constexpr, radius: int, limit: int, STEP: tl.constexpr) -> Any:
    """Along one axis, where the windows of LENGTH positions begin, and how many steps cover them."""
    begin = tl.maximum(start - radius, 0)
    return begin, tl.cdiv(tl.minimum(start + LENGTH + radius, limit) - begin, STEP)


@triton.jit
def _select_kernel(
    anchors: Matrix,
    candidates: Matrix,
    window: Window,  # or None
    own_start: int,  # or None
    earlier: Matrix,  # the keys of the pass before, or None
    partials: Matrix,
    ROWS: tl.constexpr,
    STREAM: tl.constexpr,
    KEPT: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    block, split = tl.program_id(0), tl.program_id(1)
    if window is None:
        rows, steps = block_range(block, ROWS), tl.cdiv(candidates.rows, STREAM)
    else:
        BROAD: tl.constexpr = ROWS // _PATCH_HEIGHT
        STRIDE: tl.constexpr = STREAM // _PATCH_HEIGHT
        patches = tl.cdiv(window.width, BROAD)
        top, left = block // patches * _PATCH_HEIGHT, block % patches * BROAD
        rows, own_y, own_x = _patch(window, 0, top, left, ROWS)
        top, down = _reach(top, _PATCH_HEIGHT, window.radius, window.height, _PATCH_HEIGHT)
        left, across = _reach(left, BROAD, window.radius, window.width, STRIDE)
        steps = candidates.rows // anchors.rows * down * across
    inside = rows < anchors.rows
    if earlier is not None:
        last = earlier.data + to_int64(rows) * earlier.row_stride + (earlier.columns - 1)
        last_rank, last_index = _halves(tl.load(last, mask=inside, other=0)[:, None])

    # Empty slots differ, so that one alone is the worst. Slots that are not wanted are never the worst.
    slots = tl.arange(0, KEPT)[None, :]
    wanted = inside[:, None] & (slots < partials.columns)
    best = _pack(tl.where(wanted, _NO_MATCH, _LAST), tl.where(wanted, slots, 0))
    begin, end = split_range(split, partials.rows, steps)
    tl.assume(anchors.columns > 0)
    for step in range(begin, end):
        if window is None:
            others = block_range(step, STREAM)
            allowed = (others < candidates.rows)[None, :]
        else:
            frame, y0, x0 = step // across // down, step // across % down, step % across
            others, y, x = _patch(window, frame, top + y0 * _PATCH_HEIGHT, left + x0 * STRIDE, STREAM)
            distance = tl.maximum(tl.abs(y[None, :] - own_y[:, None]), tl.abs(x[None, :] - own_x[:, None]))
            allowed = (others < candidates.rows)[None, :] & (distance <= window.radius)
        ranks = _ranks(products(anchors, rows, candidates, others, 0, WIDTH, PRECISION))
        if own_start is not None:
            allowed = allowed & (others[None, :] != own_start + rows[:, None])
        if earlier is not None:
            later = (ranks < last_rank) | ((ranks == last_rank) & (others[None, :] > last_index))
            allowed = allowed & later
        best = _admit(best, tl.where(allowed, ranks, _NO_MATCH), others)

    pointers = (
        partials.data + to_int64(rows)[:, None] * partials.batch_stride + split * partials.row_stride + slots
    )
    tl.store(pointers, best, mask=wanted)


@triton.jit
def _unpack_kernel(
    keys: tl.tensor, scores: tl.tensor, indices: tl.tensor, count: int, BLOCK: tl.constexpr
) -> None:
    places = block_range(to_int64(tl.program_id(0)), BLOCK)
    score, index, _ = unpack(tl.load(keys + places, mask=places < count, other=0))
    tl.store(scores + places, score, mask=places < count)
    tl.store(indices + places, to_int64(index), mask=places < count)
