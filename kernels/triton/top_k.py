"""`(queries @ candidates.T).topk(k)` in one kernel: each tile of scores goes from `dot` to a running top-k.

No score reaches memory. This design is for the tensor cores; top_k_slabs.py has the one for exact float32.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.launch import Settings, Table, ceil_div, launch
from tilefuse.kernels.softmax_tiles import product_step, products
from tilefuse.kernels.splits import check_counts, split_count, split_range
from tilefuse.kernels.tiles import Matrix, block_range, matrix, optional_matrix
from tilefuse.kernels.top_k_keys import INT32_MAX, empty_keys, in_passes, last_keys, store_keys, update_keys

PATCH_HEIGHT = tl.constexpr(8)  # with a window, a block is a patch of the frame with this many rows

# Without maxnreg, ptxas spills a register to fit one more program on a multiprocessor.
_FLOAT32 = Table(Settings(8, 2, BLOCK_M=64, BLOCK_N=32, maxnreg=128))
_DENSE = Table(
    Settings(4, 3, BLOCK_M=64, BLOCK_N=64, maxnreg=255), sm_90=Settings(8, 3, BLOCK_M=128, BLOCK_N=128)
)
_WINDOWED = Table(Settings(4, 3, BLOCK_M=64, BLOCK_N=64))  # a larger patch wastes more scores outside windows


class Window(NamedTuple):
    """The queries are a frame's positions in row-major order, and the candidates those of several frames."""

    height: int
    width: int
    radius: int


def best_keys(
    queries: Tensor,
    candidates: Tensor,
    k: int,
    own_start: int = -1,
    window: Window | None = None,
    **constants: Any,
) -> Tensor:
    """The keys (queries, k), best first. See top_k_keys.py.

    Unless `own_start` is negative, query i skips candidate own_start + i.
    """
    count, width = queries.shape
    check_counts(queries=count, candidates=len(candidates))
    table = _FLOAT32 if queries.dtype == torch.float32 else _WINDOWED if window else _DENSE
    blocks, steps = _tile_counts(table.on(queries.device), count, len(candidates), window)
    # Each split starts with an empty top-k, and so with many insertions: keep the splits few and long.
    splits = split_count(ceil_div(steps, 2), blocks, queries.device, resident=4 if window else 2)

    def run_pass(previous: Tensor | None, partials: Tensor, slots: int) -> None:
        launch(
            _top_k_kernel,
            lambda settings: (_tile_counts(settings, count, len(candidates), window)[0], splits),
            table,
            matrix(queries),
            matrix(candidates),
            window,
            None if own_start < 0 else own_start,
            optional_matrix(previous),
            matrix(partials),
            SLOTS=slots,
            BLOCK_K=min(product_step(queries.dtype, width), 64),
            **constants,
        )

    return in_passes(queries, count, splits, k, run_pass)


def _tile_counts(settings: dict[str, Any], queries: int, candidates: int, window: Window | None) -> Any:
    """The number of blocks of queries, and the most tiles of candidates that one block scores."""
    if window is None:
        return ceil_div(queries, settings["BLOCK_M"]), ceil_div(candidates, settings["BLOCK_N"])
    height, width, radius = window
    patch_height = PATCH_HEIGHT.value
    query_width, candidate_width = settings["BLOCK_M"] // patch_height, settings["BLOCK_N"] // patch_height
    steps_y = ceil_div(min(patch_height + 2 * radius, height), patch_height)
    steps_x = ceil_div(min(query_width + 2 * radius, width), candidate_width)
    frames = candidates // queries
    return ceil_div(height, patch_height) * ceil_div(width, query_width), frames * steps_y * steps_x


@triton.jit
def _patch(window: Window, frame: tl.tensor, top: tl.tensor, left: tl.tensor, SIZE: tl.constexpr) -> Any:
    """The index, y and x of each of a patch's SIZE positions. Outside the frame the index is INT32_MAX."""
    offsets = tl.arange(0, SIZE)
    y, x = top + offsets // (SIZE // PATCH_HEIGHT), left + offsets % (SIZE // PATCH_HEIGHT)
    indices = (frame * window.height + y) * window.width + x
    return tl.where((y < window.height) & (x < window.width), indices, INT32_MAX), y, x


@triton.jit
def _window_range(start: tl.tensor, LENGTH: tl.constexpr, radius: int, limit: int, STEP: tl.constexpr) -> Any:
    """Along one axis, where the windows of LENGTH positions begin, and how many steps cover them."""
    begin = tl.maximum(start - radius, 0)
    return begin, tl.cdiv(tl.minimum(start + LENGTH + radius, limit) - begin, STEP)


@triton.jit
def _top_k_kernel(
    queries: Matrix,
    candidates: Matrix,
    window: Window,  # or None
    own_start: int,  # or None
    previous: Matrix,  # the keys of the pass before, or None
    partials: Matrix,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLOTS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    block, split = tl.program_id(0), tl.program_id(1)
    if window is None:
        rows, steps = block_range(block, BLOCK_M), tl.cdiv(candidates.rows, BLOCK_N)
    else:
        QUERY_WIDTH: tl.constexpr = BLOCK_M // PATCH_HEIGHT
        CANDIDATE_WIDTH: tl.constexpr = BLOCK_N // PATCH_HEIGHT
        patches_x = tl.cdiv(window.width, QUERY_WIDTH)
        top, left = block // patches_x * PATCH_HEIGHT, block % patches_x * QUERY_WIDTH
        rows, query_y, query_x = _patch(window, 0, top, left, BLOCK_M)
        top, steps_y = _window_range(top, PATCH_HEIGHT, window.radius, window.height, PATCH_HEIGHT)
        left, steps_x = _window_range(left, QUERY_WIDTH, window.radius, window.width, CANDIDATE_WIDTH)
        steps = candidates.rows // queries.rows * steps_y * steps_x
    below = None if previous is None else last_keys(previous, rows)
    best = empty_keys(rows < queries.rows, partials, SLOTS)

    begin, end = split_range(split, partials.rows, steps)
    tl.assume(queries.columns > 0)
    for step in range(begin, end):
        if window is None:
            columns = block_range(step, BLOCK_N)
            mask = (columns < candidates.rows)[None, :]
        else:
            frame, step_y, step_x = step // steps_x // steps_y, step // steps_x % steps_y, step % steps_x
            columns, y, x = _patch(
                window, frame, top + step_y * PATCH_HEIGHT, left + step_x * CANDIDATE_WIDTH, BLOCK_N
            )
            distance = tl.maximum(
                tl.abs(y[None, :] - query_y[:, None]), tl.abs(x[None, :] - query_x[:, None])
            )
            mask = (columns < candidates.rows)[None, :] & (distance <= window.radius)
        scores = products(queries, rows, candidates, columns, 0, BLOCK_K, PRECISION)
        if own_start is not None:
            mask = mask & (columns[None, :] != own_start + rows[:, None])
        best = update_keys(best, scores, columns, mask, below)
    store_keys(partials, rows, rows < queries.rows, split, best)
