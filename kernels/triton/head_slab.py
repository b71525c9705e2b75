"""The head losses of one slab of samples, and the gradient of its student's logits.

One pass over the logits finds each row's max and sumexp, and a second forms the loss and the gradient.
`student` is a Matrix (V, B, K) of logits. Given `weight` (K, D), it is (V, B, D) features instead, and both
passes compute its logits in registers.
"""

from typing import Any

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.distillation import (
    load_row,
    load_statistics,
    long_tile,
    merge_splits,
    softmax,
    sum_targets,
)
from tilefuse.kernels.launch import Settings, Table, ceil_div, launch
from tilefuse.kernels.softmax_tiles import LOWEST, exponent_scale, online_softmax
from tilefuse.kernels.splits import split_count, split_range
from tilefuse.kernels.tiles import Matrix, Scalar, block_range, dot, load, load_scalar, matrix, store
from tilefuse.utils.dtypes import empty_float32

# The tiles where logits are computed. The slabs and the cost model follow them, so all GPUs share them.
STATISTICS_TILE = {"BLOCK_M": 128, "BLOCK_N": 128}
LOSS_TILE = {"BLOCK_M": 64, "BLOCK_N": 128}

_PRODUCTS = Table(Settings(8, 2), sm_89=Settings(8, 3))
_FOUR_WARPS = Table(Settings(4, 1))
_EIGHT_WARPS = Table(Settings(8, 1))


def block_k(itemsize: int) -> int:
    """How many of the features' columns a product takes at once."""
    return 128 // itemsize


def row_statistics(
    student: Matrix,
    weight: Matrix | None,
    teacher: Matrix,
    center: Matrix,
    temperatures: tuple[Scalar, Scalar],
    pairing: tuple[int, int, int],
) -> Tensor:
    """(2, V + G, B): each row's max and sumexp."""
    like, batch, (views, teacher_views, _) = student.data, student.rows, pairing
    tile: dict[str, Any] = long_tile(center.columns, 4096) if weight is None else STATISTICS_TILE
    blocks = ceil_div(views * batch, tile["BLOCK_M"]) + ceil_div(teacher_views * batch, tile["BLOCK_M"])
    steps = ceil_div(center.columns, tile["BLOCK_N"])
    splits = split_count(steps, blocks, like.device, resident=8 if weight is None else 2)
    rows = (views + teacher_views) * batch
    partials = matrix(empty_float32(like, 2, rows, splits))
    launch(
        _statistics_kernel,
        (blocks, splits),
        _EIGHT_WARPS if weight is None else _PRODUCTS,
        *(student, weight, teacher, center, partials, *temperatures, views, teacher_views),
        BLOCK_K=block_k(like.itemsize),
        **tile,
    )
    if splits == 1:
        return partials.data
    statistics, tile = empty_float32(like, 2, rows), long_tile(splits, 1024, minimum=1)
    arguments = partials, statistics, *temperatures, views * batch
    launch(_merge_kernel, (ceil_div(rows, tile["BLOCK_M"]),), _FOUR_WARPS, *arguments, **tile)
    return statistics


def loss_and_gradient(
    student: Matrix,
    weight: Matrix | None,
    teacher: Matrix,
    center: Matrix,
    temperatures: tuple[Scalar, Scalar],
    pairing: tuple[int, int, int],
    statistics: Tensor,
    sample_weights: Tensor | None,
    earlier: Tensor | None,
    grad_logits: Matrix | None,
) -> Tensor:
    """Partial sums of the weighted loss. They include the `earlier` ones, of a slab that was no longer.

    `grad_logits` (V, B, K) gets the gradient, times the student's temperature and `gradient_scale`.
    """
    like = student.data
    tile: dict[str, Any] = long_tile(center.columns, 2048) if weight is None else LOSS_TILE
    programs = ceil_div(student.rows, tile["BLOCK_M"]) * ceil_div(center.columns, tile["BLOCK_N"])
    losses = empty_float32(like, programs)
    launch(
        _loss_kernel,
        (programs,),
        _FOUR_WARPS if weight is None else _PRODUCTS,
        *(student, weight, teacher, center, statistics, sample_weights),
        *((losses, 0) if earlier is None else (earlier, earlier.shape[0])),  # one compilation serves both
        *(losses, grad_logits, gradient_scale(like.dtype, pairing[1]), *temperatures, *pairing),
        BLOCK_K=block_k(like.itemsize),
        **tile,
    )
    return losses


def gradient_scale(dtype: torch.dtype, teacher_views: int) -> float:
    """Probabilities near 1/K would underflow in float16. This power of two takes their bound, G, to 2^15."""
    return 2.0 ** (15 - (teacher_views - 1).bit_length()) if dtype == torch.float16 else 1.0


@triton.jit
def _logits(
    source: Matrix,
    weight: Matrix,
    view: tl.tensor,
    samples: tl.tensor,
    prototypes: tl.tensor,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """A float32 tile. `view` is a number, or a column with one for each sample."""
    if weight is None:
        logits = load(source, samples, prototypes, view).to(tl.float32)
    else:
        logits = tl.zeros((samples.shape[0], prototypes.shape[0]), tl.float32)
        tl.assume(source.columns > 0)  # a path around the loop makes ptxas serialise every wgmma in it
        for first in range(0, source.columns, BLOCK_K):
            columns = first + tl.arange(0, BLOCK_K)
            tile = load(weight, prototypes, columns)
            logits = dot(load(source, samples, columns, view), tl.trans(tile), logits, PRECISION)
    return logits


@triton.jit
def _write_partials(
    source: Matrix,
    weight: Matrix,
    center: Matrix,
    temperature: tl.tensor,
    rows: tl.tensor,
    count: int,
    prototype_count: int,
    partials: Matrix,
    offset: int,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The online softmax of `rows`, out of `count`, over this program's split of the prototypes."""
    view, samples = rows // source.rows, tl.where(rows < count, rows % source.rows, source.rows)
    split, scale = tl.program_id(1), exponent_scale(temperature)
    row_max, sumexp = tl.full(rows.shape, LOWEST, tl.float32), tl.zeros(rows.shape, tl.float32)
    begin, end = split_range(split, partials.columns, tl.cdiv(prototype_count, BLOCK_N))
    for step in range(begin, end):
        prototypes = block_range(step, BLOCK_N)
        logits = _logits(source, weight, view[:, None], samples, prototypes, BLOCK_K, PRECISION)
        if center is not None:
            logits -= load_row(center, prototypes)
        logits = tl.where((prototypes < prototype_count)[None, :], logits, float("-inf"))
        row_max, sumexp, _, _ = online_softmax(row_max, sumexp, logits, scale)
    rows = tl.where(rows < count, offset + rows, partials.rows)
    store(partials, rows, split + tl.arange(0, 1), row_max[:, None], 0)
    store(partials, rows, split + tl.arange(0, 1), sumexp[:, None], 1)


@triton.jit
def _statistics_kernel(
    student: Matrix,
    weight: Matrix,
    teacher: Matrix,
    center: Matrix,
    partials: Matrix,
    temperature: tl.tensor,
    teacher_temperature: tl.tensor,
    views: int,
    teacher_views: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The first programs take the student's rows, and the others the teacher's."""
    block, student_rows = tl.program_id(0), views * student.rows
    student_blocks = tl.cdiv(student_rows, BLOCK_M)
    if block < student_blocks:
        _write_partials(
            student, weight, None, temperature, block_range(block, BLOCK_M), student_rows,
            center.columns, partials, 0, BLOCK_N, BLOCK_K, PRECISION,
        )  # fmt: skip
    else:
        _write_partials(
            teacher, None, center, teacher_temperature, block_range(block - student_blocks, BLOCK_M),
            teacher_views * teacher.rows, center.columns, partials, student_rows, BLOCK_N, BLOCK_K, PRECISION,
        )  # fmt: skip


@triton.jit
def _merge_kernel(
    partials: Matrix,
    statistics: tl.tensor,
    temperature: tl.tensor,
    teacher_temperature: tl.tensor,
    student_rows: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    rows = block_range(tl.program_id(0), BLOCK_M)
    temperatures = tl.where(rows < student_rows, load_scalar(temperature), load_scalar(teacher_temperature))
    row_max, sumexp, _, _ = merge_splits(partials, 0, rows, tl.arange(0, BLOCK_N), temperatures[:, None])
    tl.store(statistics + rows, row_max, mask=rows < partials.rows)
    tl.store(statistics + partials.rows + rows, sumexp, mask=rows < partials.rows)


@triton.jit(do_not_specialize=["earlier_count"])
def _loss_kernel(
    student: Matrix,
    weight: Matrix,
    teacher: Matrix,
    center: Matrix,
    statistics: tl.tensor,
    sample_weights: tl.tensor,
    earlier: tl.tensor,
    earlier_count: int,
    losses: tl.tensor,
    grad_logits: Matrix,
    scale: float,
    temperature: tl.tensor,
    teacher_temperature: tl.tensor,
    views: int,
    teacher_views: int,
    same: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A view costs `pairs * log(sumexp) + sum(targets * (row_max - logits)) / temperature`."""
    program, blocks = tl.program_id(0), tl.cdiv(student.rows, BLOCK_M)
    samples, prototypes = block_range(program % blocks, BLOCK_M), block_range(program // blocks, BLOCK_N)
    inside = samples < student.rows
    weights = tl.full((BLOCK_M,), 1.0, tl.float32)
    if sample_weights is not None:
        weights = tl.load(sample_weights + samples, mask=inside, other=0.0)

    log_sums, cross = tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    targets = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for view in range(views):
        if view <= same:  # the later views are all paired with every view of the teacher
            targets = sum_targets(
                teacher, center, teacher_temperature, statistics, view, views, teacher_views, same,
                samples, prototypes,
            )  # fmt: skip
            targets = tl.where((prototypes < center.columns)[None, :], targets, 0.0)
        pairs = teacher_views - tl.cast(view < same, tl.int32)
        logits = _logits(student, weight, view, samples, prototypes, BLOCK_K, PRECISION)
        row_max, sumexp = load_statistics(statistics, view, views + teacher_views, samples, student.rows)
        if pairs > 0:
            cross += tl.sum(targets * (row_max[:, None] - logits), 1)
            if program < blocks:  # once for each sample
                log_sums += pairs * tl.log(sumexp)
        if grad_logits is not None:
            tile = softmax(logits, row_max, sumexp, temperature) * pairs - targets
            tile = tl.where(pairs > 0, tile * (weights * scale)[:, None], 0.0)
            store(grad_logits, samples, prototypes, tile, view)

    loss = tl.sum(tl.where(inside, weights * (log_sums + tl.div_rn(cross, load_scalar(temperature))), 0.0))
    tl.store(losses + program, loss + tl.load(earlier + program, mask=program < earlier_count, other=0.0))
