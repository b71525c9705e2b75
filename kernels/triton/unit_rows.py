"""`F.normalize` and its derivative, on tiles of whole rows."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.launch import Settings, Table, block_size, ceil_div, launch
from tilefuse.kernels.tiles import Matrix, block_range, load, matrix, store

_EPSILON = tl.constexpr(1e-12)
_TILES = Table(Settings(4, 1))


def launch_on_rows(kernel: Any, count: int, width: int, *arguments: Any, **constants: Any) -> None:
    """Launches a kernel whose programs each take ROWS of `count` rows, in a tile WIDTH wide."""
    rows, block, warps = _row_tile(width)
    grid = (ceil_div(count, rows),)
    launch(kernel, grid, _TILES, *arguments, ROWS=rows, WIDTH=block, num_warps=warps, **constants)


@functools.lru_cache(maxsize=256)
def _row_tile(width: int) -> tuple[int, int, int]:
    """ROWS, WIDTH and the warps."""
    if width > tl.TRITON_MAX_TENSOR_NUMEL:
        raise ValueError(f"rows may be at most {tl.TRITON_MAX_TENSOR_NUMEL} wide on a GPU; got {width}")
    block = block_size(width, tl.TRITON_MAX_TENSOR_NUMEL)
    return block_size(1024 // block, 32, minimum=1), block, block_size(block // 256, 16, minimum=4)


def empty_units(like: Tensor, *counts: int) -> Tensor:
    """Room for unit rows. They are padded with zeros to a width that a GPU can load 16 bytes at a time."""
    return like.new_empty(*counts, 16 * ceil_div(like.shape[1], 16))


def normalize_into(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    """Normalises several matrices of one width in one launch."""
    count, width = max([source.shape[0] for source in sources]), sources[0].shape[1]
    matrices = tuple(map(matrix, sources)), tuple(map(matrix, targets))
    launch_on_rows(_normalize_kernel, count, width, *matrices)


def unit_copies(*sources: Tensor) -> tuple[Tensor, ...]:
    targets = tuple(empty_units(source, len(source)) for source in sources)
    normalize_into(sources, targets)
    return targets


@triton.jit
def load_units(source: Matrix, rows: tl.tensor, columns: tl.tensor, NORMALIZE: tl.constexpr) -> Any:
    """The rows in float32, divided by their lengths if NORMALIZE, and those lengths."""
    tile = load(source, rows, columns).to(tl.float32)
    length = tl.sqrt_rn(tl.sum(tile * tile, 1, keep_dims=True))
    if NORMALIZE:
        length = tl.where(length < _EPSILON, _EPSILON, length)  # tl.maximum would drop a NaN
        tile = tl.div_rn(tile, length)
    return tile, length


@triton.jit
def before_normalizing(
    gradient: tl.tensor, units: tl.tensor, length: tl.tensor, NORMALIZE: tl.constexpr
) -> tl.tensor:
    """The gradient of the rows that `load_units` read, from that of those it returned."""
    if NORMALIZE:
        along = tl.where(length == _EPSILON, 0.0, tl.sum(gradient * units, 1, keep_dims=True))
        gradient = (gradient - along * units) / length
    return gradient


@triton.jit
def _normalize_kernel(sources: tl.tuple, targets: tl.tuple, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> None:
    rows, columns = block_range(tl.program_id(0), ROWS), tl.arange(0, WIDTH)
    for index in tl.static_range(len(sources)):
        if tl.program_id(0) * ROWS < sources[index].rows:
            units, _ = load_units(sources[index], rows, columns, True)
            store(targets[index], rows, columns, units)
