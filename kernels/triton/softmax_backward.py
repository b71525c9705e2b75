"""`(weights[:, None] * terms).T @ values`: a softmax computed again, and applied from the other side.

The anchors here were the candidates of `softmax.sweep`, and the result is their gradient, or their values'.
"""

from torch import Tensor

import triton
import triton.language as tl
from tilefuse.dtypes import empty_float32
from tilefuse.kernels.launch import Settings, Table, ceil_div, launch
from tilefuse.kernels.softmax_tiles import (
    Skip,
    Tables,
    accumulate,
    candidate_range,
    candidate_splits,
    empty_sum,
    exponent_scale,
    mask_tile,
    place,
    product_step,
    products,
    result_step,
)
from tilefuse.kernels.tiles import Matrix, Scalar, block_range, dot, load, store, to_int64

# Up to this scale, a temperature of 0.03, the exponentials of cosines are far inside float32's range.
PEAKLESS_SCALE = tl.constexpr(48.0)

_HELD = Table(
    Settings(4, 2, ROWS=64, STREAM=32),
    sm_89=Settings(8, 3, ROWS=128, STREAM=32),
    sm_90=Settings(8, 3, ROWS=128, STREAM=64),
)
_TILES = Tables(
    up_to_64=_HELD,
    up_to_128=_HELD,
    wider=Table(Settings(8, 2, ROWS=64, STREAM=32), sm_90=Settings(8, 2, ROWS=128, STREAM=32)),
    float32=Table(Settings(8, 2, ROWS=64, STREAM=16)),
)


def pull(
    anchors: Matrix,
    candidates: Matrix,
    values: Matrix,
    temperature: Scalar,
    row_maxes: Tensor,
    weights: Tensor,
    batches: int = 1,
    skip: Skip | None = None,
    *,
    mutual: bool = False,
    cosines: bool = False,
) -> Tensor:
    """Parts (splits, batches, anchors, channels), in float32, whose sum over the splits is the result.

    Args:
        peaks, weights: contiguous, a number for each candidate of each batch.
        mutual: the anchors have softmaxes over the candidates too, and an entry is the sum of both terms.
            They are then the candidates of the batches in reverse, and so are the statistics.
        cosines: with `mutual`, the peaks are 0 up to PEAKLESS_SCALE, so one exponential serves both terms.
    """
    dtype, count, width, channels = anchors.data.dtype, anchors.rows, anchors.columns, values.columns
    table = _TILES.pick(dtype, width, channels)
    step, out = product_step(dtype, width), result_step(dtype, channels)
    copies = batches * ceil_div(channels, out)
    splits = candidate_splits(table, anchors, candidates, copies)
    partials = empty_float32(anchors.data, splits, batches, count, channels)
    launch(
        _pull_kernel,
        lambda settings: (splits * copies * ceil_div(count, settings["ROWS"]),),
        table,
        anchors,
        candidates,
        None if values is candidates and width <= step else values,
        temperature,
        row_maxes,
        weights,
        skip,
        Matrix(partials, count, channels, channels, 1, count * channels),
        batches,
        splits,
        MUTUAL=mutual,
        COSINES=cosines,
        WIDTH=step,
        HELD=width <= step,
        OUT=out,
    )
    return partials


@triton.jit
def _pull_kernel(
    anchors: Matrix,
    candidates: Matrix,
    values: Matrix,  # None where the candidates' tile serves
    temperature: tl.tensor,
    row_maxes: tl.tensor,
    weights: tl.tensor,
    skip: Skip,  # or None
    partials: Matrix,
    batches: int,
    splits: int,
    MUTUAL: tl.constexpr,
    COSINES: tl.constexpr,
    ROWS: tl.constexpr,
    STREAM: tl.constexpr,
    WIDTH: tl.constexpr,
    HELD: tl.constexpr,
    OUT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    part, top, chunk = place(tl.program_id(0), partials.rows, partials.columns, ROWS, OUT)
    split, batch = part // batches, part % batches
    rows, features, columns = top + tl.arange(0, ROWS), tl.arange(0, WIDTH), block_range(chunk, OUT)
    scale = exponent_scale(temperature)
    if HELD:
        held = load(anchors, rows, features, batch)
    theirs = to_int64(batch) * candidates.rows
    if MUTUAL:
        own_peak = tl.load(row_maxes + theirs + rows, mask=rows < anchors.rows, other=0.0)[:, None]
        own_weight = tl.load(weights + theirs + rows, mask=rows < anchors.rows, other=0.0)[:, None]
        theirs = to_int64(batches - 1 - batch) * candidates.rows

    total, unit = empty_sum(ROWS, OUT, anchors.data.dtype.element_ty)
    begin, end = candidate_range(split, splits, candidates.rows, STREAM)
    for left in range(begin, end, STREAM):
        others = left + tl.arange(0, STREAM)
        weight = tl.load(weights + theirs + others, mask=others < candidates.rows, other=0.0)[None, :]
        if HELD:
            tile = load(candidates, others, features, batch)
            scores = dot(held, tl.trans(tile), None, PRECISION)
        else:
            scores = products(anchors, rows, candidates, others, batch, WIDTH, PRECISION)
        exponents = scores * scale  # here, as Triton 3.6 fails on a wgmma that only branches read
        if COSINES and scale <= PEAKLESS_SCALE:
            terms = tl.exp2(exponents) * (own_weight + weight)
        else:
            row_max = tl.load(row_maxes + theirs + others, mask=others < candidates.rows, other=0.0)[None, :]
            terms = tl.exp2((scores - row_max) * scale) * weight
            if MUTUAL:
                terms += tl.exp2((scores - own_peak) * scale) * own_weight
        if values is not None:
            tile = load(values, others, columns, batch)
        terms = mask_tile(terms, 0.0, top, left, candidates.rows, skip)
        total, unit = accumulate(total, unit, terms, tile, PRECISION)
    store(partials, rows, columns, total * unit[:, None], part)
