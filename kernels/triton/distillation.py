"""Cross-entropies between a teacher's softmaxes and a student's, from logits that are loaded or computed.

A pair's loss is `log(mass) + sum(p * (peak - s)) / temperature`, with the student's logits s, their peak and
mass, and the teacher's probabilities p. No term is negative, so nothing cancels. One pass keeps both online
softmaxes and that sum. A row's statistics are its peak and mass, as in `softmax_tiles`.
"""

from typing import Any, NamedTuple

from torch import Tensor

import triton
import triton.language as tl
from tilefuse.dtypes import empty_float32
from tilefuse.kernels.launch import Table, ceil_div, launch
from tilefuse.kernels.softmax_tiles import LOWEST, exponent_scale, online_softmax
from tilefuse.kernels.splits import check_counts, split_count, split_range
from tilefuse.kernels.tiles import (
    Matrix,
    Scalar,
    block_range,
    dot,
    load,
    load_scalar,
    matrix,
    optional_matrix,
    store,
    to_int64,
)
from tilefuse.kernels.unit_rows import launch_on_rows


class _Numbers(NamedTuple):
    temperature: Any
    view_count: int


class Network(NamedTuple):
    """The student or the teacher, as one argument of a kernel. `network` makes one."""

    views: Any  # a Matrix (views, B, K) of logits, or (views, B, D) of features
    numbers: _Numbers
    weight: Any  # None, or the Matrix (K, D) that turns the features into logits


def network(views: Tensor, weight: Tensor | None, temperature: Scalar) -> Network:
    return Network(matrix(views), _Numbers(temperature, len(views)), optional_matrix(weight))


def cross_entropies(
    student: Network, teacher: Network, center: Tensor, skip_same: bool, table: Table, tile: dict[str, int]
) -> tuple[Tensor, Tensor]:
    """Each sample's sum over its pairs (B,), and the statistics (2, V + G, B).

    A tile has ROWS of the samples' pairs and STREAM prototypes. A sample's pairs are neighbours, so that
    what they share comes from the cache.
    """
    batch, same = student.views.rows, _same_views(student, teacher, skip_same)
    pairs = student.numbers.view_count * teacher.numbers.view_count - same
    count, new = batch * pairs, empty_float32(center, 0)
    check_counts(pairs_of_rows=count, prototypes=len(center))
    usual = table.on(center.device) | tile
    steps, blocks = ceil_div(len(center), usual["STREAM"]), ceil_div(count, usual["ROWS"])
    splits = split_count(steps, blocks, center.device, resident=8)
    partials = matrix(new.new_empty(5, count, splits))
    arguments = student, teacher, matrix(center[None]), partials, same
    launch(_pairs_kernel, lambda s: (ceil_div(count, s["ROWS"]), splits), table, *arguments, **tile)

    losses = new.new_empty(batch, pairs)
    allocate = new.new_zeros if same == 1 else new.new_empty  # only then has a view no pair
    statistics = allocate(2, student.numbers.view_count + teacher.numbers.view_count, batch)
    temperatures, views = (
        (student.numbers.temperature, teacher.numbers.temperature),
        (student.numbers.view_count, teacher.numbers.view_count),
    )
    launch_on_rows(_loss_kernel, count, splits, partials, *temperatures, *views, same, losses, statistics)
    return losses[:, 0] if pairs == 1 else losses.sum(1), statistics


def reduced(sums: Tensor, divisor: int | None) -> Tensor:
    return sums if divisor is None else sums.sum() / divisor


def by_sample(grad: Tensor, batch: int, divisor: int | None) -> Tensor:
    """The gradient of the sums, from that of `reduced`."""
    return grad if divisor is None else (grad / divisor).expand(batch)


def write_gradient(
    gradient: Tensor,
    grad: Tensor,
    student: Network,
    teacher: Network,
    center: Tensor,
    statistics: Tensor,
    skip_same: bool,
    table: Table,
    tile: dict[str, int],
) -> None:
    """Fills the gradient (V, B, K) of the student's logits. These K may be any run of the prototypes."""
    _, batch, prototypes = gradient.shape
    launch(
        _gradient_kernel,
        lambda s: (ceil_div(batch, s["ROWS"]) * ceil_div(prototypes, s["STREAM"]),),
        table,
        student,
        teacher,
        matrix(center[None]),
        statistics.contiguous(),
        grad.contiguous(),
        matrix(gradient),
        _same_views(student, teacher, skip_same),
        **tile,
    )


def _same_views(student: Network, teacher: Network, skip_same: bool) -> int:
    """How many pairs (i, i) are left out."""
    return min(student.numbers.view_count, teacher.numbers.view_count) if skip_same else 0


@triton.jit
def _pair_at(rows: tl.tensor, student_views: int, teacher_views: int, same: int) -> Any:
    """The sample, the student's view and the teacher's of each of these rows."""
    pairs = student_views * teacher_views - same
    pair = rows % pairs
    cell = pair + tl.minimum(pair // student_views + 1, same)  # in the G×V table, past its diagonal's cells
    return rows // pairs, cell % student_views, cell // student_views


@triton.jit
def _logits(
    source: Network, view: tl.tensor, samples: tl.tensor, prototypes: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """A float32 tile. `view` is a number, or a column with one for each sample."""
    if source.weight is None:
        total = load(source.views, samples, prototypes, view).to(tl.float32)
    else:
        STEP: tl.constexpr = 16 if source.views.data.dtype.element_ty == tl.float32 else 64
        total = tl.zeros((samples.shape[0], prototypes.shape[0]), tl.float32)
        tl.assume(source.views.columns > 0)
        for first in range(0, source.views.columns, STEP):
            features = first + tl.arange(0, STEP)
            tile = load(source.weight, prototypes, features)
            total = dot(load(source.views, samples, features, view), tl.trans(tile), total, PRECISION)
    return total


@triton.jit
def _center_at(center: Matrix, prototypes: tl.tensor) -> tl.tensor:
    return load(center, tl.arange(0, 1), prototypes).to(tl.float32)


@triton.jit
def _pairs_kernel(
    student: Network,
    teacher: Network,
    center: Matrix,
    partials: Matrix,
    same: int,
    ROWS: tl.constexpr,
    STREAM: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    rows, split = block_range(tl.program_id(0), ROWS), tl.program_id(1)
    samples, view, teacher_view = _pair_at(rows, student.numbers.view_count, teacher.numbers.view_count, same)
    scale, teacher_scale = (
        exponent_scale(student.numbers.temperature),
        exponent_scale(teacher.numbers.temperature),
    )
    row_max, sumexp = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    teacher_peak, teacher_mass, shortfall = row_max, sumexp, sumexp

    begin, end = split_range(split, partials.columns, tl.cdiv(center.columns, STREAM))
    for step in range(begin, end):
        prototypes = block_range(step, STREAM)
        inside = (prototypes < center.columns)[None, :]
        centred = _logits(teacher, teacher_view[:, None], samples, prototypes, PRECISION)
        centred = tl.where(inside, centred - _center_at(center, prototypes), float("-inf"))
        teacher_peak, grown, targets, decay = online_softmax(
            teacher_peak, teacher_mass, centred, teacher_scale
        )

        logits = _logits(student, view[:, None], samples, prototypes, PRECISION)
        new_max, sumexp, _, _ = online_softmax(
            row_max, sumexp, tl.where(inside, logits, float("-inf")), scale
        )
        shortfall = (shortfall + teacher_mass * (new_max - row_max)) * decay
        shortfall += tl.sum(targets * (new_max[:, None] - logits), 1)
        row_max, teacher_mass = new_max, grown

    results = row_max, sumexp, teacher_peak, teacher_mass, shortfall
    for index in tl.static_range(5):
        pointers = (
            partials.data
            + to_int64(partials.batch_stride) * index
            + to_int64(rows) * partials.row_stride
            + split
        )
        tl.store(pointers, results[index], mask=rows < partials.rows)


@triton.jit
def _merged(partials: Matrix, first: int, rows: tl.tensor, splits: tl.tensor, temperature: tl.tensor) -> Any:
    """A softmax's peak and mass, and for each of its parts the distance to that peak, the decay and mass."""
    row_maxes = tl.where((splits < partials.columns)[None, :], load(partials, rows, splits, first), LOWEST)
    row_max, sumexps = tl.max(row_maxes, 1), load(partials, rows, splits, first + 1)
    distances = row_max[:, None] - row_maxes
    decays = tl.exp2(-distances * exponent_scale(temperature))
    return row_max, tl.sum(sumexps * decays, 1), distances, decays, sumexps


@triton.jit
def _loss_kernel(
    partials: Matrix,
    temperature: tl.tensor,
    teacher_temperature: tl.tensor,
    student_views: int,
    teacher_views: int,
    same: int,
    losses: tl.tensor,
    statistics: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    rows, splits = block_range(tl.program_id(0), ROWS), tl.arange(0, WIDTH)
    inside = rows < partials.rows
    row_max, sumexp, distances, _, _ = _merged(partials, 0, rows, splits, temperature)
    teacher_peak, teacher_mass, _, decays, sumexps = _merged(partials, 2, rows, splits, teacher_temperature)
    shortfall = tl.sum((load(partials, rows, splits, 4) + sumexps * distances) * decays, 1)
    loss = tl.log(sumexp) + tl.div_rn(shortfall, teacher_mass * load_scalar(temperature))
    tl.store(losses + rows, loss, mask=inside)

    # A view's first pair writes its statistics.
    samples, view, teacher_view = _pair_at(rows, student_views, teacher_views, same)
    batch = to_int64(partials.rows // (student_views * teacher_views - same))
    to_masses = batch * (student_views + teacher_views)
    row_maxes, writes = (
        statistics + view * batch + samples,
        teacher_view == ((view == 0) & (same > 0)).to(tl.int32),
    )
    tl.store(row_maxes, row_max, mask=inside & writes)
    tl.store(row_maxes + to_masses, sumexp, mask=inside & writes)
    row_maxes = statistics + (student_views + teacher_view) * batch + samples
    writes = view == ((teacher_view == 0) & (same > 0)).to(tl.int32)
    tl.store(row_maxes, teacher_peak, mask=inside & writes)
    tl.store(row_maxes + to_masses, teacher_mass, mask=inside & writes)


@triton.jit
def _softmax(
    logits: tl.tensor, row_maxes: tl.tensor, to_masses: tl.tensor, inside: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    row_max, sumexp = (
        tl.load(row_maxes, mask=inside, other=0.0),
        tl.load(row_maxes + to_masses, mask=inside, other=1.0),
    )
    return tl.exp2((logits - row_max[:, None]) * scale) * (1.0 / sumexp)[:, None]


@triton.jit
def _gradient_kernel(
    student: Network,
    teacher: Network,
    center: Matrix,
    statistics: tl.tensor,
    grad: tl.tensor,
    gradient: Matrix,
    same: int,
    ROWS: tl.constexpr,
    STREAM: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    blocks, batch = tl.cdiv(gradient.rows, ROWS), to_int64(gradient.rows)
    samples, prototypes = (
        block_range(tl.program_id(0) % blocks, ROWS),
        block_range(tl.program_id(0) // blocks, STREAM),
    )
    inside, to_masses = (
        samples < gradient.rows,
        batch * (student.numbers.view_count + teacher.numbers.view_count),
    )
    scale, teacher_scale = (
        exponent_scale(student.numbers.temperature),
        exponent_scale(teacher.numbers.temperature),
    )
    factor = tl.div_rn(
        tl.load(grad + samples, mask=inside, other=0.0), load_scalar(student.numbers.temperature)
    )

    targets = tl.zeros((ROWS, STREAM), tl.float32)
    for view in range(student.numbers.view_count):
        skips = tl.cast(view < same, tl.int32)
        pairs = teacher.numbers.view_count - skips
        if view <= same:  # each later view has the targets of the one before: those of all the teacher's
            targets = tl.zeros((ROWS, STREAM), tl.float32)
            for pair in range(pairs):
                other = pair + skips * tl.cast(pair >= view, tl.int32)
                centred = _logits(teacher, other, samples, prototypes, PRECISION)
                centred -= _center_at(center, prototypes)
                row_maxes = statistics + (student.numbers.view_count + other) * batch + samples
                targets += _softmax(centred, row_maxes, to_masses, inside, teacher_scale)
        logits = _logits(student, view, samples, prototypes, PRECISION)
        own = _softmax(logits, statistics + view * batch + samples, to_masses, inside, scale)
        slopes = (own * pairs - targets) * factor[:, None]
        store(gradient, samples, prototypes, tl.where(pairs > 0, slopes, 0.0), view)
