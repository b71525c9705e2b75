"""Merges softmaxes over splits of the candidates, in a fixed order."""

from typing import Any, NamedTuple

from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.launch import Settings, Table, block_size, ceil_div, launch
from tilefuse.kernels.softmax_tiles import LOWEST, LogitScale, Statistics, log2_scale, store_statistics
from tilefuse.kernels.tiles import block_range, to_int64

# Left to choose, ptxas spills a little to stay at 96 registers.
MERGE = Table(Settings(4, 1, BLOCK_M=16, SPLITS=32), sm_89=Settings(4, 1, BLOCK_M=16, SPLITS=32, maxnreg=128))


class Partials(NamedTuple):
    """Each row's softmax over each split. Batches are laid end to end."""

    statistics: Any  # (splits, 2, rows): row_max and sumexp
    readouts: Any  # (splits, rows, channels), or None
    splits: int
    rows: int
    channels: int = 1


def merge_into(
    statistics: Statistics,
    partials: Partials,
    scale: LogitScale,
    readouts: Tensor | None = None,
    earlier: Partials | None = None,
) -> None:
    """Writes row_max and sumexp over all splits, those of `earlier` included, and the readouts if any."""
    launch(
        _merge_kernel,
        lambda settings: (ceil_div(partials.rows, settings["BLOCK_M"]),),
        MERGE,
        statistics,
        partials,
        earlier,
        scale,
        readouts,
        BLOCK_D=block_size(partials.channels, 128),
    )


@triton.jit
def _load_splits(partials: Partials, splits: tl.tensor, rows: tl.tensor) -> Any:
    pointers = partials.statistics + to_int64(splits) * 2 * partials.rows + rows
    inside = (rows < partials.rows) & (splits < partials.splits)
    row_max = tl.load(pointers, mask=inside, other=LOWEST)
    return row_max, tl.load(pointers + partials.rows, mask=inside, other=0.0)


@triton.jit
def _add_splits(
    row_max: tl.tensor,
    sumexp: tl.tensor,
    partials: Partials,
    rows: tl.tensor,
    scale: tl.tensor,
    SPLITS: tl.constexpr,
) -> Any:
    for first in range(0, partials.splits, SPLITS):
        maxes, sums = _load_splits(partials, first + tl.arange(0, SPLITS)[:, None], rows[None, :])
        new_max = tl.maximum(row_max, tl.max(maxes, 0))
        sumexp *= tl.exp2((row_max - new_max) * scale)
        sumexp += tl.sum(sums * tl.exp2((maxes - new_max[None, :]) * scale), 0)
        row_max = new_max
    return row_max, sumexp


@triton.jit
def merge_statistics(partials: Partials, rows: tl.tensor, scale: tl.tensor, SPLITS: tl.constexpr) -> Any:
    """These rows' row_max and sumexp over all the candidates."""
    row_max, sumexp = tl.full(rows.shape, LOWEST, tl.float32), tl.zeros(rows.shape, tl.float32)
    return _add_splits(row_max, sumexp, partials, rows, scale, SPLITS)


@triton.jit
def merge_readouts(
    result: tl.tensor,
    channels: int,
    partials: Partials,
    rows: tl.tensor,
    row_max: tl.tensor,
    sumexp: tl.tensor,
    scale: tl.tensor,
    FILL: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Writes these rows of the contiguous `result` (rows, channels). A row whose sumexp is 0 gets FILL."""
    for first in range(0, channels, BLOCK_D):
        columns = first + tl.arange(0, BLOCK_D)[None, :]
        inside = (rows < partials.rows)[:, None] & (columns < channels)
        total = tl.zeros((rows.shape[0], BLOCK_D), tl.float32)
        for split in tl.range(partials.splits, loop_unroll_factor=4):
            its_max, its_sumexp = _load_splits(partials, split, rows)
            weight = its_sumexp * tl.exp2((its_max - row_max) * scale) / sumexp
            offsets = (to_int64(split) * partials.rows + rows)[:, None] * partials.channels + columns
            its_readout = tl.load(partials.readouts + offsets, mask=inside, other=0.0)
            total += tl.where(its_sumexp[:, None] == 0, 0.0, weight[:, None] * its_readout)
        total = tl.where(sumexp[:, None] == 0, FILL, total)
        tl.store(result + to_int64(rows)[:, None] * channels + columns, total, mask=inside)


@triton.jit
def _merge_kernel(
    statistics: Statistics,
    partials: Partials,
    earlier: Partials,  # or None
    logit_scale: LogitScale,
    readouts: tl.tensor,  # or None
    BLOCK_M: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    rows, scale = block_range(tl.program_id(0), BLOCK_M), log2_scale(logit_scale)
    row_max, sumexp = merge_statistics(partials, rows, scale, SPLITS)
    if earlier is not None:
        row_max, sumexp = _add_splits(row_max, sumexp, earlier, rows, scale, 1)
    store_statistics(statistics, rows, (row_max, sumexp))
    if readouts is not None:
        merge_readouts(
            readouts, partials.channels, partials, rows, row_max, sumexp, scale, float("nan"), BLOCK_D
        )
