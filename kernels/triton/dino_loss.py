"""DINO's and iBOT's losses from logits: one pass over them forward, and one backward.

With the student's logits s and the teacher's probabilities p, a pair of views costs
`log(sumexp) + sum(p * (row_max - s)) / temperature`. No term is negative, so nothing cancels.
"""

from typing import Any

from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.distillation import (
    as_row,
    load_row,
    load_statistics,
    long_tile,
    merge_splits,
    pairing,
    softmax,
    sum_targets,
)
from tilefuse.kernels.launch import Settings, Table, ceil_div, launch
from tilefuse.kernels.softmax_tiles import LOWEST, exponent_scale, online_softmax
from tilefuse.kernels.splits import check_counts, split_count, split_range
from tilefuse.kernels.tiles import Matrix, Scalar, block_range, load, load_scalar, matrix, store, to_int64
from tilefuse.utils.dtypes import empty_float32

_FOUR_WARPS = Table(Settings(4, 1))
_EIGHT_WARPS = Table(Settings(8, 1))
_MERGE_TILE = 2048  # partials
_MERGE_STEPS = 8  # one program merges this many tiles in about the time that a second launch would take


def forward(
    student: Tensor,
    teacher: Tensor,
    center: Tensor,
    student_temperature: Scalar,
    teacher_temperature: Scalar,
    skip_same: bool,
    divisor: int | None,
) -> tuple[Tensor, Tensor]:
    _, batch, prototypes = student.shape
    views, teacher_views, same = pairing(student, teacher, skip_same)
    pairs = views * teacher_views - same
    rows = batch * pairs  # a sample's pairs are neighbours, so the logits that they share come from the cache
    check_counts(pairs_of_rows=rows, prototypes=prototypes)
    options = student_temperature, teacher_temperature, views, teacher_views, same

    tile = long_tile(prototypes, 4096)
    blocks = ceil_div(rows, tile["BLOCK_M"])
    splits = split_count(ceil_div(prototypes, tile["BLOCK_N"]), blocks, student.device, resident=8)
    partials = matrix(empty_float32(student, 5, rows, splits))
    logits = matrix(student), matrix(teacher), as_row(center)
    launch(_pairs_kernel, (blocks, splits), _EIGHT_WARPS, *logits, partials, *options, **tile)

    statistics = empty_float32(student, 2, views + teacher_views, batch)
    if same == 1:  # one view has no pair, so nothing writes its statistics
        statistics.zero_()
    tile = long_tile(splits, _MERGE_TILE, minimum=1)
    blocks = ceil_div(rows, tile["BLOCK_M"])
    programs = 1 if blocks <= _MERGE_STEPS else blocks
    if divisor is None:
        losses = empty_float32(student, batch) if pairs == 1 else empty_float32(student, batch, pairs)
    else:
        losses = empty_float32(student) if programs == 1 else empty_float32(student, programs)
    outputs = statistics, losses, None if divisor is None else float(divisor)
    launch(_merge_kernel, (programs,), _EIGHT_WARPS, partials, *outputs, *options, **tile)
    return losses.sum(-1) if losses.ndim > (divisor is None) else losses, statistics


def backward(
    grad: Tensor,
    student: Tensor,
    teacher: Tensor,
    center: Tensor,
    student_temperature: Scalar,
    teacher_temperature: Scalar,
    statistics: Tensor,
    skip_same: bool,
    divisor: int | None,
) -> Tensor:
    _, batch, prototypes = student.shape
    grad_student, tile = student.new_empty(student.shape), long_tile(prototypes, 2048)
    launch(
        _backward_kernel,
        (ceil_div(batch, tile["BLOCK_M"]) * ceil_div(prototypes, tile["BLOCK_N"]),),
        _FOUR_WARPS,
        matrix(student),
        matrix(teacher),
        as_row(center),
        statistics.contiguous(),
        grad,
        grad.stride(0) if divisor is None else 0,
        float(divisor or 1),
        matrix(grad_student),
        student_temperature,
        teacher_temperature,
        *pairing(student, teacher, skip_same),
        **tile,
    )
    return grad_student


@triton.jit
def _pair_at(rows: tl.tensor, views: int, teacher_views: int, same: int) -> Any:
    """The sample, the student's view and the teacher's view of each of these rows."""
    pairs = views * teacher_views - same
    pair = rows % pairs
    cell = pair + tl.minimum(pair // views + 1, same)  # its index in the G×V table, skipping the diagonal
    return rows // pairs, cell % views, cell // views


@triton.jit
def _pairs_kernel(
    student: Matrix,
    teacher: Matrix,
    center: Matrix,
    partials: Matrix,
    temperature: tl.tensor,
    teacher_temperature: tl.tensor,
    views: int,
    teacher_views: int,
    same: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """For each pair and split: both online softmaxes, and `cross`, which is sum(p * (row_max - s)).

    Until the splits are merged, p is not divided by the teacher's sumexp.
    """
    rows, split = block_range(tl.program_id(0), BLOCK_M), tl.program_id(1)
    samples, view, teacher_view = _pair_at(rows, views, teacher_views, same)
    scale, teacher_scale = exponent_scale(temperature), exponent_scale(teacher_temperature)
    row_max, sumexp = tl.full((BLOCK_M,), LOWEST, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    teacher_max, teacher_sumexp, cross = row_max, sumexp, sumexp

    begin, end = split_range(split, partials.columns, tl.cdiv(center.columns, BLOCK_N))
    for step in range(begin, end):
        prototypes = block_range(step, BLOCK_N)
        inside = (prototypes < center.columns)[None, :]
        centred = load(teacher, samples, prototypes, teacher_view[:, None]).to(tl.float32)
        centred = tl.where(inside, centred - load_row(center, prototypes), float("-inf"))
        teacher_max, new_teacher_sumexp, targets, rescale = online_softmax(
            teacher_max, teacher_sumexp, centred, teacher_scale
        )

        logits = load(student, samples, prototypes, view[:, None]).to(tl.float32)
        new_max, sumexp, _, _ = online_softmax(
            row_max, sumexp, tl.where(inside, logits, float("-inf")), scale
        )
        cross = (cross + teacher_sumexp * (new_max - row_max)) * rescale
        cross += tl.sum(targets * (new_max[:, None] - logits), 1)
        row_max, teacher_sumexp = new_max, new_teacher_sumexp

    results = row_max, sumexp, teacher_max, teacher_sumexp, cross
    for index in tl.static_range(5):
        store(partials, rows, split + tl.arange(0, 1), results[index][:, None], index)


@triton.jit
def _merge_kernel(
    partials: Matrix,
    statistics: tl.tensor,
    losses: tl.tensor,
    divisor: float,
    temperature: tl.tensor,
    teacher_temperature: tl.tensor,
    views: int,
    teacher_views: int,
    same: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Writes the statistics, and each pair's loss or, with a `divisor`, each program's sum over it."""
    batch = to_int64(partials.rows // (views * teacher_views - same))
    sumexps = statistics + batch * (views + teacher_views)
    splits, total = tl.arange(0, BLOCK_N), tl.zeros((BLOCK_M,), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(partials.rows, BLOCK_M), tl.num_programs(0)):
        rows = block_range(block, BLOCK_M)
        inside = rows < partials.rows
        row_max, sumexp, gaps, _ = merge_splits(partials, 0, rows, splits, temperature)
        teacher_max, teacher_sumexp, _, rescale = merge_splits(partials, 2, rows, splits, teacher_temperature)
        cross = load(partials, rows, splits, 4) + load(partials, rows, splits, 3) * gaps
        cross = tl.sum(cross * rescale, 1)
        loss = tl.log(sumexp) + tl.div_rn(cross, teacher_sumexp * load_scalar(temperature))
        if divisor is None:
            tl.store(losses + rows, loss, mask=inside)
        else:
            total += tl.where(inside, loss, 0.0)

        # A view's first pair writes its statistics.
        samples, view, teacher_view = _pair_at(rows, views, teacher_views, same)
        first = inside & (teacher_view == ((view == 0) & (same > 0)).to(tl.int32))
        tl.store(statistics + view * batch + samples, row_max, mask=first)
        tl.store(sumexps + view * batch + samples, sumexp, mask=first)
        first = inside & (view == ((teacher_view == 0) & (same > 0)).to(tl.int32))
        tl.store(statistics + (views + teacher_view) * batch + samples, teacher_max, mask=first)
        tl.store(sumexps + (views + teacher_view) * batch + samples, teacher_sumexp, mask=first)
    if divisor is not None:
        tl.store(losses + tl.program_id(0), tl.div_rn(tl.sum(total), load_scalar(divisor)))


@triton.jit
def _backward_kernel(
    student: Matrix,
    teacher: Matrix,
    center: Matrix,
    statistics: tl.tensor,
    grad: tl.tensor,
    grad_stride: int,
    divisor: float,
    grad_student: Matrix,
    temperature: tl.tensor,
    teacher_temperature: tl.tensor,
    views: int,
    teacher_views: int,
    same: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    blocks = tl.cdiv(student.rows, BLOCK_M)
    samples = block_range(tl.program_id(0) % blocks, BLOCK_M)
    prototypes = block_range(tl.program_id(0) // blocks, BLOCK_N)
    factor = tl.load(grad + to_int64(samples) * grad_stride, mask=samples < student.rows, other=0.0)
    factor = tl.div_rn(tl.div_rn(factor, load_scalar(divisor)), load_scalar(temperature))

    targets = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for view in range(views):
        if view <= same:  # the later views are all paired with every view of the teacher
            targets = sum_targets(
                teacher, center, teacher_temperature, statistics, view, views, teacher_views, same,
                samples, prototypes,
            )  # fmt: skip
        pairs = teacher_views - tl.cast(view < same, tl.int32)
        logits = load(student, samples, prototypes, view).to(tl.float32)
        row_max, sumexp = load_statistics(statistics, view, views + teacher_views, samples, student.rows)
        grad_logits = (softmax(logits, row_max, sumexp, temperature) * pairs - targets) * factor[:, None]
        store(grad_student, samples, prototypes, tl.where(pairs > 0, grad_logits, 0.0), view)
