"""The register design, as in flash attention: what its forward and backward kernels share.

A program holds BLOCK_M anchors and BLOCK_D columns of their result in registers, and loops over the
candidates BLOCK_N at a time. Nothing quadratic reaches memory, but each further BLOCK_D columns need the
scores again, so it suits narrow features. Where there are too few anchors to fill the GPU, the candidates are
split among programs. It runs on the tensor cores alone: exact float32 takes the slab design.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.launch import Table, block_size, ceil_div
from tilefuse.kernels.splits import check_counts, split_count
from tilefuse.kernels.tiles import to_int64

_GRAIN = tl.constexpr(128)  # a split has a whole number of these, whatever BLOCK_N is tuned to


class Tables(NamedTuple):
    """A kernel's settings: for half precision by the wider of its operands, and for TF32."""

    up_to_64: Table
    up_to_128: Table
    wider: Table
    tf32: Table

    def pick(self, dtype: torch.dtype, width: int) -> Table:
        if dtype == torch.float32:
            return self.tf32
        return self.up_to_64 if width <= 64 else self.up_to_128 if width <= 128 else self.wider


def widest_result(itemsize: int) -> int:
    """The most columns of a result that a program holds."""
    return 128 if itemsize == 4 else 256


def result_block(dtype: torch.dtype, width: int) -> int:
    """BLOCK_D, for a result this wide."""
    return block_size(width, widest_result(dtype.itemsize))


def candidate_splits(table: Table, anchors: Tensor, candidates: int, copies: int, resident: int = 1) -> int:
    """How many splits give each SM `resident` programs, with `copies` for each block of anchors already."""
    count, device = anchors.shape[-2], anchors.device
    check_counts(rows=max(count, candidates))
    programs = copies * ceil_div(count, table.on(device)["BLOCK_M"])
    return split_count(candidates // _GRAIN.value, programs, device, resident)


@triton.jit
def result_tile(
    program: tl.tensor, count: int, width: int, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr
) -> Any:
    """Which (count, width) matrix of results a program writes, its first row, and which block of columns.

    Neighbouring programs read the same candidates, and so find them in the L2 cache.
    """
    chunks, blocks = (width + BLOCK_D - 1) // BLOCK_D, (count + BLOCK_M - 1) // BLOCK_M
    return program // chunks // blocks, program // chunks % blocks * BLOCK_M, program % chunks


@triton.jit
def candidate_range(split: tl.tensor, splits: int, count: int, BLOCK_N: tl.constexpr) -> Any:
    """Where this split's candidates begin and end. `candidate_splits` leaves every split some."""
    tl.static_assert(_GRAIN % BLOCK_N == 0)
    grains = to_int64((count + _GRAIN - 1) // _GRAIN)
    begin = (grains * split // splits).to(tl.int32) * _GRAIN
    end = tl.minimum((grains * (split + 1) // splits).to(tl.int32) * _GRAIN, count)
    tl.assume(begin < end)  # a path around the loop makes ptxas serialise every wgmma in it
    return begin, end
