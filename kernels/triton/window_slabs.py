"""The top-k within each position's window in exact float32, from products of the nearby positions alone.

The frames are cut into vertical strips, and copied out as (strips, H, F, strip_width + 2 * halo, D). The halo
is the radius, so a strip of the reference frames holds all the windows of that strip of the target. (A single
strip needs no halo.) A slab is a band of the target's rows. Its candidates, the rows within the radius, are
then contiguous in each strip, and one batched product scores them for all strips.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.backends.tuning.budget import memory_budget
from tilefuse.backends.tuning.designs import Cost
from tilefuse.kernels.launch import Settings, Table, block_size, ceil_div, launch
from tilefuse.kernels.splits import check_counts
from tilefuse.kernels.tiles import Matrix, block_range, load, matrix, store
from tilefuse.kernels.top_k_slabs import Band, select

MIN_STRIP_WIDTH = 16
MIN_SLAB_LENGTH = 128  # queries of each strip: a tile of cuBLAS

_COPY = Table(Settings(4, 1, BLOCK_M=16))


class Plan(NamedTuple):
    strip_width: int
    halo: int
    slab_length: int
    cost: Cost


@functools.lru_cache(maxsize=64)
def plan(frames: int, height: int, width: int, depth: int, radius: int, budget: int) -> Plan:
    """The cheapest strips and slabs within the budget. Smaller ones waste fewer flops, and launch more."""
    layouts = [(width, 0)]
    narrow = (
        max(1, ceil_div(radius, MIN_STRIP_WIDTH)) * MIN_STRIP_WIDTH
    )  # so the halos at most triple a strip
    if narrow + 2 * radius < width:
        layouts.append((narrow, radius))
    plans = []
    for strip_width, halo in layouts:
        strips, queries = ceil_div(width, strip_width), height * strip_width
        per_y = strips * frames * (strip_width + 2 * halo)  # candidates
        for doublings in range(((queries - 1) // MIN_SLAB_LENGTH).bit_length() + 1):
            length = MIN_SLAB_LENGTH << doublings
            slabs = _slabs(height, strip_width, radius, length)
            sizes = [(end - begin) * (bottom - top) * per_y for begin, end, top, bottom in slabs]
            if doublings and 4 * max(sizes) > budget:
                break
            moved = 8 * (sum(sizes) + height * per_y * depth)
            plans.append(Plan(strip_width, halo, length, Cost(3 * len(sizes), 2 * depth * sum(sizes), moved)))
    return min(plans, key=lambda plan: plan.cost.seconds("float32"))


def best_keys(reference: Tensor, target: Tensor, k: int, radius: int) -> Tensor:
    """The keys (H * W, k) of `target` (H, W, D) among `reference` (F, H, W, D), best first."""
    frames, height, width, depth = reference.shape
    strip_width, halo, length, _ = plan(frames, height, width, depth, radius, memory_budget())
    queries, candidates = _strips(target[None], strip_width, 0), _strips(reference, strip_width, halo).mT
    strips, per_y, keys = len(queries), frames * (strip_width + 2 * halo), []
    for begin, end, top, bottom in _slabs(height, strip_width, radius, length):
        band = Band(height, width, frames, radius, strip_width, halo, begin, top)
        operands = queries[:, begin:end], candidates[:, :, top * per_y : bottom * per_y]
        keys.append(select(torch.bmm(*operands), k, band=band).view(strips, -1, k))
    by_strip = (keys[0] if len(keys) == 1 else torch.cat(keys, 1)).view(strips, height, strip_width, k)
    return by_strip.transpose(0, 1).flatten(1, 2)[:, :width].flatten(0, 1)


def _slabs(height: int, strip_width: int, radius: int, length: int) -> Iterator[tuple[int, int, int, int]]:
    """Each slab's range of a strip's queries, and the range of y that their windows cover."""
    count = height * strip_width
    for begin in range(0, count, length):
        end = min(begin + length, count)
        top, bottom = begin // strip_width - radius, ceil_div(end, strip_width) + radius
        yield begin, end, max(top, 0), min(bottom, height)


def _strips(frames: Tensor, strip_width: int, halo: int) -> Tensor:
    """(F, H, W, D) as (strips, H * F * (strip_width + 2 * halo), D), with zeros outside the frame."""
    count, height, width, depth = frames.shape
    strips, rows = ceil_div(width, strip_width), height * count * (strip_width + 2 * halo)
    check_counts(candidates=strips * rows)
    out = frames.new_empty(strips, rows, depth)
    launch(
        _strips_kernel,
        lambda settings: (strips * ceil_div(rows, settings["BLOCK_M"]),),
        _COPY,
        matrix(frames.flatten(0, 2)),
        matrix(out),
        count,
        height,
        width,
        strip_width,
        halo,
        BLOCK_N=block_size(depth, 128),
    )
    return out


@triton.jit
def _strips_kernel(
    positions: Matrix,  # (F * H * W, D)
    out: Matrix,
    frames: int,
    height: int,
    width: int,
    strip_width: int,
    halo: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    blocks, span = tl.cdiv(out.rows, BLOCK_M), strip_width + 2 * halo
    strip, rows = tl.program_id(0) // blocks, block_range(tl.program_id(0) % blocks, BLOCK_M)
    line = rows // span
    y, frame, x = line // frames, line % frames, strip * strip_width - halo + rows % span
    in_frame = (y < height) & (x >= 0) & (x < width)
    sources = tl.where(in_frame, (frame * height + y) * width + x, positions.rows)
    for block in range(tl.cdiv(out.columns, BLOCK_N)):
        columns = block_range(block, BLOCK_N)
        store(out, rows, columns, load(positions, sources, columns), strip)
