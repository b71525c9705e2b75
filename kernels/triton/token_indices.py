"""Reading the token indices `keep` (B, K): visible token j, or slot j, is token `keep[b, j]` of the sequence.

A kernel that writes the whole sequence searches `keep` for its own token indices. So each element has one
writer, and no launch is needed to fill zeros or to invert `keep`.
"""

from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.launch import block_size, ceil_div
from tilefuse.kernels.tiles import Matrix, block_range, to_int64

OUT_OF_RANGE = tl.constexpr("keep holds an index outside the sequence")
REPEATED = tl.constexpr("keep repeats an index within a row")

# A kernel needs debug=True to keep its asserts. This turns off the overflow checks that debug=True adds.
ASSERTS_ONLY = {"sanitize_overflow": False}


@triton.jit
def load_indices(keep: Matrix, sample: tl.tensor, slots: tl.tensor, length: tl.tensor) -> tl.tensor:
    """`keep[sample, slots]`. A slot past the end gives -1, and so does a bad index, after an assert."""
    exists = slots < keep.columns
    pointers = keep.data + to_int64(sample) * keep.row_stride + to_int64(slots) * keep.column_stride
    indices = tl.load(pointers, mask=exists, other=0)
    inside = (indices >= 0) & (indices < length)
    tl.device_assert(inside, OUT_OF_RANGE)
    return tl.where(exists & inside, indices, -1)


@triton.jit
def find_slots(
    keep: Matrix,
    sample: tl.tensor,
    indices: tl.tensor,
    after: tl.tensor,
    length: tl.tensor,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """For each token index, the first slot past `after` that holds it (K if none does), and how many do."""
    first = tl.zeros((indices.shape[0], BLOCK_K), tl.int32) + keep.columns
    count = tl.zeros((indices.shape[0], BLOCK_K), tl.int32)
    for block in range(tl.cdiv(keep.columns, BLOCK_K)):
        slots = block_range(block, BLOCK_K)
        kept = load_indices(keep, sample, slots, length)
        matches = (kept[None, :] == indices[:, None]) & (slots[None, :] > after)
        first = tl.where(matches, tl.minimum(first, slots[None, :]), first)
        count += matches.to(tl.int32)
    return tl.min(first, 1), tl.sum(count, 1)


@triton.jit
def program_tile(
    length: tl.tensor, width: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """This program's sample (or split), rows and columns. The grid is 1-D, as other axes end at 65,535."""
    blocks_n, blocks_m = tl.cdiv(width, BLOCK_N), tl.cdiv(length, BLOCK_M)
    row_block = tl.program_id(0) // blocks_n
    rows = block_range(row_block % blocks_m, BLOCK_M)
    return row_block // blocks_m, rows, block_range(tl.program_id(0) % blocks_n, BLOCK_N)


def tiling(length: int, width: int) -> tuple[int, dict[str, int]]:
    """How many tiles cover one sample, and their shape: up to 256 columns, and 32 elements a thread."""
    columns = block_size(width, 256)
    rows = min(32, 4096 // columns)
    return ceil_div(length, rows) * ceil_div(width, columns), {"BLOCK_M": rows, "BLOCK_N": columns}


def raise_if_bad(keep: Tensor, length: int, distinct: bool = False) -> None:
    """The interpreter drops asserts, so CPU tensors are checked here. The kernels skip bad indices."""
    if not keep.is_cpu:
        return
    if ((keep < 0) | (keep >= length)).any():
        raise IndexError(OUT_OF_RANGE.value)
    if distinct and (keep.sort().values.diff() == 0).any():
        raise IndexError(REPEATED.value)
