"""`softmax(anchors @ candidates.T * scale) @ values` in the register design."""

import triton
import triton.language as tl
from tilefuse.kernels.launch import Settings, Table, ceil_div, launch
from tilefuse.kernels.partials import Partials
from tilefuse.kernels.registers import Tables, candidate_range, candidate_splits, result_block, result_tile
from tilefuse.kernels.softmax_tiles import (
    LOWEST,
    LogitScale,
    Skip,
    Statistics,
    log2_scale,
    mask_tile,
    online_softmax,
    product_step,
    products,
    store_positives,
)
from tilefuse.kernels.tiles import Matrix, dot, load, optional_matrix, round_to, store, to_int64
from tilefuse.utils.dtypes import empty_float32

_SMALL = Settings(4, 2, BLOCK_M=64, BLOCK_N=32)
_WITH_READOUT = Tables(
    up_to_64=Table(Settings(4, 3, BLOCK_M=64, BLOCK_N=64), sm_90=Settings(4, 3, BLOCK_M=64, BLOCK_N=128)),
    up_to_128=Table(
        _SMALL, sm_89=Settings(8, 2, BLOCK_M=128, BLOCK_N=32), sm_90=Settings(8, 3, BLOCK_M=128, BLOCK_N=64)
    ),
    wider=Table(Settings(8, 2, BLOCK_M=64, BLOCK_N=32), sm_90=Settings(8, 2, BLOCK_M=128, BLOCK_N=64)),
    tf32=Table(Settings(8, 2, BLOCK_M=64, BLOCK_N=32), sm_90=Settings(8, 2, BLOCK_M=128, BLOCK_N=32)),
)
# Two programs fit on an SM, so that one's exponentials overlap the other's products.
_NARROW = Table(
    _SMALL,
    sm_89=Settings(8, 2, BLOCK_M=128, BLOCK_N=64),
    sm_90=Settings(8, 2, BLOCK_M=128, BLOCK_N=128, maxnreg=128),
)
# Left to choose, ptxas spills a register to fit one more program.
_WIDE = Table(
    Settings(4, 3, BLOCK_M=64, BLOCK_N=64, maxnreg=255), sm_90=Settings(8, 3, BLOCK_M=128, BLOCK_N=128)
)
_STATISTICS_ALONE = Tables(up_to_64=_NARROW, up_to_128=_NARROW, wider=_WIDE, tf32=_WIDE)


def softmax(
    anchors: Matrix,
    candidates: Matrix,
    values: Matrix | None,
    scale: LogitScale,
    batches: int = 1,
    skip: Skip | None = None,
    positives: Statistics | None = None,
) -> Partials:
    """Without `values`, the partials hold statistics alone. `values` may be `candidates`.

    They are at most `widest_result` wide. Where the anchors are the candidates, `positives` gets the scores
    that `skip` hides.
    """
    like, count, width = anchors.data, anchors.rows, anchors.columns
    channels = 1 if values is None else values.columns
    table = (_STATISTICS_ALONE if values is None else _WITH_READOUT).pick(like.dtype, max(width, channels))
    step = product_step(like.dtype, width)
    splits = candidate_splits(table, like, candidates.rows, batches, resident=2 if values is None else 1)
    statistics = empty_float32(like, splits * 2, batches, count)
    readouts = None if values is None else empty_float32(like, splits * batches, count, channels)
    launch(
        _forward_kernel,
        lambda settings: (splits * batches * ceil_div(count, settings["BLOCK_M"]),),
        table,
        anchors,
        candidates,
        None if values is candidates and width <= step else values,
        scale,
        skip,
        statistics,
        optional_matrix(readouts),
        positives,
        batches,
        splits,
        BLOCK_K=step,
        HELD=width <= step,
        BLOCK_D=result_block(like.dtype, channels),
    )
    return Partials(statistics, readouts, splits, batches * count, channels)


@triton.jit
def _forward_kernel(
    anchors: Matrix,
    candidates: Matrix,
    values: Matrix,  # None where the candidates' tile serves, or where there is no readout
    logit_scale: LogitScale,
    skip: Skip,  # or None
    statistics: tl.tensor,
    readouts: Matrix,  # or None
    positives: Statistics,  # or None
    batches: int,
    splits: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HELD: tl.constexpr,  # the anchors fit in one tile, which is loaded once
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    partial, top, _ = result_tile(tl.program_id(0), anchors.rows, 1, BLOCK_M, 1)
    split, batch = partial // batches, partial % batches
    rows, features, channels = top + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_D)
    scale = log2_scale(logit_scale)
    if HELD:
        held = load(anchors, rows, features, batch)
    if positives is not None and split == 0:  # not in the loop, which has no registers to spare
        if HELD:
            self_scores = dot(held, tl.trans(held), None, PRECISION)
        else:
            self_scores = products(anchors, rows, anchors, rows, batch, BLOCK_K, PRECISION)
        store_positives(positives, self_scores, top, top, skip)

    row_max, sumexp = tl.full((BLOCK_M,), LOWEST, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    begin, end = candidate_range(split, splits, candidates.rows, BLOCK_N)
    for left in range(begin, end, BLOCK_N):
        columns = left + tl.arange(0, BLOCK_N)
        if HELD:
            tile = load(candidates, columns, features, batch)
            scores = dot(held, tl.trans(tile), None, PRECISION)
        else:
            scores = products(anchors, rows, candidates, columns, batch, BLOCK_K, PRECISION)
        scores = mask_tile(scores, float("-inf"), top, left, candidates.rows, skip)
        row_max, sumexp, terms, rescale = online_softmax(row_max, sumexp, scores, scale)
        if values is not None:
            tile = load(values, columns, channels, batch)
        if readouts is not None:
            total = dot(round_to(terms, tile.dtype), tile, total * rescale[:, None], PRECISION)

    if readouts is not None:
        store(readouts, rows, channels, total / sumexp[:, None], partial)
    pointers = statistics + (to_int64(split) * 2 * batches + batch) * anchors.rows + rows
    tl.store(pointers, row_max, mask=rows < anchors.rows)
    tl.store(pointers + to_int64(batches) * anchors.rows, sumexp, mask=rows < anchors.rows)
