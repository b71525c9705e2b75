"""Reading `keep` (B, K), which gives the place in the sequence of each slot of the visible tokens.

A kernel that writes the whole sequence searches `keep` for its own places. So each element has one writer,
and there is neither a zero fill nor an inverse table to launch.
"""

from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.launch import block_size, ceil_div
from tilefuse.kernels.tiles import Matrix, block_range, to_int64

OUTSIDE = tl.constexpr("keep holds an index outside the sequence")
REPEATED = tl.constexpr("keep repeats an index within a row")

# Only a kernel with debug=True keeps its asserts. It would also check every integer operation for overflow.
ASSERTS_ONLY = {"sanitize_overflow": False}


@triton.jit
def read(keep: Matrix, sample: tl.tensor, slots: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The places of these slots. A slot past the end gives -1, and so does a bad index, after an assert."""
    exists = slots < keep.columns
    pointers = keep.data + to_int64(sample) * keep.row_stride + to_int64(slots) * keep.column_stride
    places = tl.load(pointers, mask=exists, other=0)
    inside = (places >= 0) & (places < length)
    tl.device_assert(inside, OUTSIDE)
    return tl.where(exists & inside, places, -1)


@triton.jit
def search(
    keep: Matrix,
    sample: tl.tensor,
    places: tl.tensor,
    after: tl.tensor,
    length: tl.tensor,
    SLOTS: tl.constexpr,
) -> tl.tensor:
    """For each place, the first slot past `after` that holds it (K if none does), and how many do."""
    first = tl.zeros((places.shape[0], SLOTS), tl.int32) + keep.columns
    count = tl.zeros((places.shape[0], SLOTS), tl.int32)
    for block in range(tl.cdiv(keep.columns, SLOTS)):
        slots = block_range(block, SLOTS)
        holds = (read(keep, sample, slots, length)[None, :] == places[:, None]) & (slots[None, :] > after)
        first = tl.where(holds, tl.minimum(first, slots[None, :]), first)
        count += holds.to(tl.int32)
    return tl.min(first, 1), tl.sum(count, 1)


@triton.jit
def own_tile(length: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """This program's sample (or group), rows and columns. Only the grid's first axis has room for any."""
    across, down = tl.cdiv(width, COLUMNS), tl.cdiv(length, ROWS)
    strip = tl.program_id(0) // across
    return strip // down, block_range(strip % down, ROWS), block_range(tl.program_id(0) % across, COLUMNS)


def tiling(length: int, width: int) -> tuple[int, dict[str, int]]:
    """How many tiles cover one sample, and their shape: rows of up to 256 elements, 32 to a thread."""
    columns = block_size(width, 256)
    rows = min(32, 4096 // columns)
    return ceil_div(length, rows) * ceil_div(width, columns), {"ROWS": rows, "COLUMNS": columns}


def raise_if_bad(keep: Tensor, length: int, distinct: bool = False) -> None:
    """The interpreter drops asserts, so CPU tensors are checked here, after the kernel has run safely."""
    if not keep.is_cpu:
        return
    if ((keep < 0) | (keep >= length)).any():
        raise IndexError(OUTSIDE.value)
    if distinct and (keep.sort().values.diff() == 0).any():
        raise IndexError(REPEATED.value)
