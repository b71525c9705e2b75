"""`softmax(anchors @ candidates.T / temperature) @ values`, with no matrix in memory.

Where there are too few anchors to fill the GPU, the candidates are split among programs. Each writes the
softmax over its share as a part, and `merge` joins the parts in a fixed order.
"""

from typing import Any, NamedTuple

from torch import Tensor

import triton
import triton.language as tl
from tilefuse.dtypes import empty_float32
from tilefuse.kernels.launch import Settings, Table, block_size, ceil_div, launch
from tilefuse.kernels.softmax_tiles import (
    LOWEST,
    Skip,
    Tables,
    candidate_range,
    candidate_splits,
    exponent_scale,
    mask_tile,
    online_softmax,
    place,
    product_step,
    products,
    result_step,
)
from tilefuse.kernels.tiles import (
    Matrix,
    Scalar,
    block_range,
    dot,
    load,
    matrix,
    optional_matrix,
    round_to,
    store,
    to_int64,
)

_SMALL = Settings(4, 2, ROWS=64, STREAM=32)
_WITH_READOUT = Tables(
    up_to_64=Table(Settings(4, 3, ROWS=64, STREAM=64), sm_90=Settings(4, 3, ROWS=64, STREAM=128)),
    up_to_128=Table(
        _SMALL, sm_89=Settings(8, 2, ROWS=128, STREAM=32), sm_90=Settings(8, 3, ROWS=128, STREAM=64)
    ),
    wider=Table(Settings(8, 2, ROWS=64, STREAM=32), sm_90=Settings(8, 2, ROWS=128, STREAM=64)),
    float32=Table(Settings(8, 2, ROWS=64, STREAM=32)),
)
# Two programs fit on a multiprocessor, so that one's exponentials overlap the other's products.
_HELD_ALONE = Table(
    _SMALL, sm_89=Settings(8, 2, ROWS=128, STREAM=64), sm_90=Settings(8, 2, ROWS=128, STREAM=128, maxnreg=128)
)
_STATISTICS_ALONE = Tables(
    up_to_64=_HELD_ALONE,
    up_to_128=_HELD_ALONE,
    wider=Table(Settings(4, 3, ROWS=64, STREAM=64), sm_90=Settings(8, 3, ROWS=128, STREAM=128)),
    float32=Table(Settings(8, 2, ROWS=64, STREAM=32), sm_89=Settings(8, 2, ROWS=64, STREAM=32, maxnreg=128)),
)
# Left to choose, ptxas spills a little to stay at 96 registers.
MERGE = Table(Settings(4, 1, ROWS=16), sm_89=Settings(4, 1, ROWS=16, maxnreg=128))


class Partials(NamedTuple):
    """The softmaxes over each split's candidates, as `merge` takes them. Batches are laid end to end."""

    statistics: Any  # (splits, 2, rows): peaks and masses
    readouts: Any  # (splits, rows, channels), or None
    splits: int
    rows: int
    channels: int


def sweep(
    anchors: Matrix,
    candidates: Matrix,
    values: Matrix | None,
    temperature: Scalar,
    batches: int = 1,
    skip: Skip | None = None,
) -> Partials:
    """The parts of the softmax. Without `values` they hold only statistics. `values` may be `candidates`."""
    dtype, count, width = anchors.data.dtype, anchors.rows, anchors.columns
    channels = 1 if values is None else values.columns
    table = (_STATISTICS_ALONE if values is None else _WITH_READOUT).pick(dtype, width, channels)
    step, out = product_step(dtype, width), result_step(dtype, channels)
    copies = batches * ceil_div(channels, out)
    splits = candidate_splits(table, anchors, candidates, copies, resident=2 if values is None else 1)
    statistics = empty_float32(anchors.data, splits * 2, batches, count)
    readouts = None if values is None else empty_float32(anchors.data, splits * batches, count, channels)
    launch(
        _sweep_kernel,
        lambda settings: (splits * copies * ceil_div(count, settings["ROWS"]),),
        table,
        anchors,
        candidates,
        None if values is candidates and width <= step else values,
        temperature,
        skip,
        statistics,
        optional_matrix(readouts),
        batches,
        splits,
        WIDTH=step,
        HELD=width <= step,
        OUT=out,
    )
    return Partials(statistics, readouts, splits, batches * count, channels)


def readout(
    anchors: Tensor, candidates: Tensor, values: Tensor, temperature: Scalar
) -> tuple[Tensor, Tensor]:
    """The readouts (B, T, C) of a batch in float32, and their peaks and masses (2, B, T)."""
    batches, count, _ = anchors.shape
    partials = sweep(matrix(anchors), matrix(candidates), matrix(values), temperature, batches)
    if partials.splits == 1:
        return partials.readouts, partials.statistics
    result = empty_float32(anchors, batches, count, partials.channels)
    statistics = empty_float32(anchors, 2, batches, count)
    launch(
        _merge_kernel,
        lambda settings: (ceil_div(partials.rows, settings["ROWS"]),),
        MERGE,
        result,
        temperature,
        partials,
        statistics,
        OUT=block_size(partials.channels, 128),
    )
    return result, statistics


@triton.jit
def _sweep_kernel(
    anchors: Matrix,
    candidates: Matrix,
    values: Matrix,  # None where the candidates' tile serves, or where there is no readout
    temperature: tl.tensor,
    skip: Skip,  # or None
    statistics: tl.tensor,
    readouts: Matrix,  # or None
    batches: int,
    splits: int,
    ROWS: tl.constexpr,
    STREAM: tl.constexpr,
    WIDTH: tl.constexpr,
    HELD: tl.constexpr,
    OUT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    if readouts is None:
        part, top, chunk = place(tl.program_id(0), anchors.rows, 1, ROWS, OUT)
    else:
        part, top, chunk = place(tl.program_id(0), anchors.rows, readouts.columns, ROWS, OUT)
    split, batch = part // batches, part % batches
    rows, features, columns = top + tl.arange(0, ROWS), tl.arange(0, WIDTH), block_range(chunk, OUT)
    scale = exponent_scale(temperature)
    if HELD:
        held = load(anchors, rows, features, batch)

    row_max, sumexp = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, OUT), tl.float32)
    begin, end = candidate_range(split, splits, candidates.rows, STREAM)
    for left in range(begin, end, STREAM):
        others = left + tl.arange(0, STREAM)
        if HELD:
            tile = load(candidates, others, features, batch)
            scores = dot(held, tl.trans(tile), None, PRECISION)
        else:
            scores = products(anchors, rows, candidates, others, batch, WIDTH, PRECISION)
        scores = mask_tile(scores, float("-inf"), top, left, candidates.rows, skip)
        row_max, sumexp, terms, decay = online_softmax(row_max, sumexp, scores, scale)
        if values is not None:
            tile = load(values, others, columns, batch)
        if readouts is not None:
            total = dot(round_to(terms, tile.dtype), tile, total * decay[:, None], PRECISION)

    if readouts is not None:
        # A backward pass subtracts this from numbers close to it, and `/` may be two last places off.
        exact: tl.constexpr = anchors.data.dtype.element_ty == tl.float32
        mean = tl.div_rn(total, sumexp[:, None]) if exact else total / sumexp[:, None]
        store(readouts, rows, columns, mean, part)
    row_maxes = statistics + (to_int64(split) * 2 * batches + batch) * anchors.rows + rows
    writes = (rows < anchors.rows) & (chunk == 0)
    tl.store(row_maxes, row_max, mask=writes)
    tl.store(row_maxes + to_int64(batches) * anchors.rows, sumexp, mask=writes)


@triton.jit
def _part_statistics(partials: Partials, split: tl.tensor, rows: tl.tensor) -> Any:
    row_maxes = partials.statistics + to_int64(split) * 2 * partials.rows + rows
    inside = rows < partials.rows
    return tl.load(row_maxes, mask=inside, other=0.0), tl.load(
        row_maxes + partials.rows, mask=inside, other=0.0
    )


@triton.jit
def merge(
    partials: Partials,
    rows: tl.tensor,
    scale: tl.tensor,
    result: tl.tensor,
    channels: int,
    nothing: tl.constexpr,
    OUT: tl.constexpr,
) -> Any:
    """These rows' peaks and masses over all the candidates.

    Writes their readouts to the contiguous `result`, if the parts have any: `nothing` where the mass is 0.
    """
    row_max, sumexp = tl.full(rows.shape, LOWEST, tl.float32), tl.zeros(rows.shape, tl.float32)
    for split in tl.range(partials.splits, loop_unroll_factor=4):
        its_peak, its_mass = _part_statistics(partials, split, rows)
        new_max = tl.maximum(row_max, its_peak)
        sumexp = sumexp * tl.exp2((row_max - new_max) * scale) + its_mass * tl.exp2(
            (its_peak - new_max) * scale
        )
        row_max = new_max

    if partials.readouts is not None:
        for first in range(0, channels, OUT):
            columns = first + tl.arange(0, OUT)[None, :]
            inside = (rows < partials.rows)[:, None] & (columns < channels)
            total = tl.zeros((rows.shape[0], OUT), tl.float32)
            for split in tl.range(partials.splits, loop_unroll_factor=4):
                its_peak, its_mass = _part_statistics(partials, split, rows)
                share = its_mass * tl.exp2((its_peak - row_max) * scale) / sumexp
                offsets = (to_int64(split) * partials.rows + rows)[:, None] * partials.channels + columns
                its_readout = tl.load(partials.readouts + offsets, mask=inside, other=0.0)
                total += tl.where(its_mass[:, None] == 0, 0.0, share[:, None] * its_readout)
            total = tl.where(sumexp[:, None] == 0, nothing, total)
            tl.store(result + to_int64(rows)[:, None] * channels + columns, total, mask=inside)
    return row_max, sumexp


@triton.jit
def _merge_kernel(
    result: tl.tensor,
    temperature: tl.tensor,
    partials: Partials,
    statistics: tl.tensor,
    ROWS: tl.constexpr,
    OUT: tl.constexpr,
) -> None:
    rows = block_range(tl.program_id(0), ROWS)
    row_max, sumexp = merge(
        partials, rows, exponent_scale(temperature), result, partials.channels, float("nan"), OUT
    )
    tl.store(statistics + rows, row_max, mask=rows < partials.rows)
    tl.store(statistics + partials.rows + rows, sumexp, mask=rows < partials.rows)
