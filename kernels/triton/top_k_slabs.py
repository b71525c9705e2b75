"""`(queries @ candidates.T).topk(k)` in exact float32: cuBLAS writes a slab of scores, and a kernel selects.

A slab holds whole rows, so all of a query's scores come from one product, and a large k repeats no product.
The keys and their order are those of top_k_keys.py.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.backends.tuning.designs import Cost, Problem
from tilefuse.kernels.launch import Settings, Table, ceil_div, launch
from tilefuse.kernels.splits import check_counts, slab_length, split_count, split_range
from tilefuse.kernels.tiles import Matrix, block_range, load, matrix, optional_matrix
from tilefuse.kernels.top_k_keys import INT32_MAX, empty_keys, in_passes, last_keys, store_keys, update_keys

# One warp, so that the reductions of an insertion need no barrier.
_SELECT = Table(Settings(1, 1, BLOCK_M=4, BLOCK_N=128))
_MIN_SPLIT_STEPS = 8  # each split starts with an empty top-k, and so with many insertions


class Band(NamedTuple):
    """Where a slab's rows and columns lie in the frames. window_slabs.py describes the strips."""

    height: int  # of a frame
    width: int
    frames: int
    radius: int
    strip_width: int
    halo: int  # the columns that a strip of candidates has on each side beyond its queries
    first_query: int  # counted within a strip, row by row
    first_y: int  # of the candidates


def design_costs(problem: Problem) -> dict[str, Cost]:
    """For sizes (queries, candidates, width): "slabs" is this file's design, and "registers" top_k.py's."""
    queries, candidates, width = problem.sizes
    flops = 2 * queries * candidates * width
    slabs = ceil_div(queries, slab_length(queries, 4 * candidates))
    return with_registers(problem, Cost(3 * slabs, flops, 8 * queries * candidates))


def with_registers(problem: Problem, slabs: Cost) -> dict[str, Cost]:
    """Slabs are for exact float32 alone. There `dot` is off the tensor cores, and must be timed to win."""
    registers = Cost(launches=2, flops=slabs.flops, bytes=0, needs_timing=problem.exact)
    return {"registers": registers, "slabs": slabs} if problem.exact else {"registers": registers}


def best_keys(queries: Tensor, candidates: Tensor, k: int, own_start: int = -1) -> Tensor:
    """As `top_k.best_keys`, for float32 and with no window."""
    count = len(queries)
    check_counts(queries=count, candidates=len(candidates))
    length, transposed = slab_length(count, 4 * len(candidates)), candidates.T
    keys = [
        select(queries[first : first + length] @ transposed, k, None if own_start < 0 else own_start + first)
        for first in range(0, count, length)
    ]
    return keys[0] if len(keys) == 1 else torch.cat(keys)


def select(scores: Tensor, k: int, own_start: int | None = None, band: Band | None = None) -> Tensor:
    """The keys (M, k) of scores (M, N). With a band, the keys (strips * M, k) of scores (strips, M, N)."""
    slab, settings = matrix(scores), _SELECT.on(scores.device)
    strips = 1 if band is None else len(scores)
    steps = ceil_div(slab.columns, settings["BLOCK_N"])
    blocks = strips * ceil_div(slab.rows, settings["BLOCK_M"])
    splits = split_count(steps // _MIN_SPLIT_STEPS, blocks, scores.device, resident=16)

    def run_pass(previous: Tensor | None, partials: Tensor, slots: int) -> None:
        launch(
            _select_kernel,
            lambda settings: (strips * ceil_div(slab.rows, settings["BLOCK_M"]), splits),
            _SELECT,
            slab,
            band,
            own_start,
            optional_matrix(previous),
            matrix(partials),
            SLOTS=slots,
        )

    return in_passes(scores, strips * slab.rows, splits, k, run_pass)


@triton.jit
def _in_window(band: Band, strip: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> Any:
    """The columns' indices in (frame, y, x) order, and which of them lie in each row's window."""
    left, span = strip * band.strip_width, band.strip_width + 2 * band.halo
    queries = band.first_query + rows
    query_y, query_x = queries // band.strip_width, left + queries % band.strip_width
    line = columns // span
    y, frame, x = band.first_y + line // band.frames, line % band.frames, left - band.halo + columns % span
    in_frame = (y < band.height) & (x >= 0) & (x < band.width)
    distance = tl.maximum(tl.abs(y[None, :] - query_y[:, None]), tl.abs(x[None, :] - query_x[:, None]))
    indices = tl.where(in_frame, (frame * band.height + y) * band.width + x, INT32_MAX)
    return indices, in_frame[None, :] & (distance <= band.radius)


@triton.jit
def _select_kernel(
    scores: Matrix,
    band: Band,  # or None
    own_start: int,  # or None
    previous: Matrix,  # the keys of the pass before, or None
    partials: Matrix,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    blocks, split = tl.cdiv(scores.rows, BLOCK_M), tl.program_id(1)
    strip, rows = tl.program_id(0) // blocks, block_range(tl.program_id(0) % blocks, BLOCK_M)
    key_rows, in_bounds = strip * scores.rows + rows, rows < scores.rows
    below = None if previous is None else last_keys(previous, key_rows)
    best = empty_keys(in_bounds, partials, SLOTS)

    begin, end = split_range(split, partials.rows, tl.cdiv(scores.columns, BLOCK_N))
    for step in range(begin, end):
        columns = block_range(step, BLOCK_N)
        indices, mask = columns, (columns < scores.columns)[None, :]
        if band is not None:
            indices, in_window = _in_window(band, strip, rows, columns)
            mask = mask & in_window
        if own_start is not None:
            mask = mask & (columns[None, :] != own_start + rows[:, None])
        best = update_keys(best, load(scores, rows, columns, strip), indices, mask, below)
    store_keys(partials, key_rows, in_bounds, split, best)
