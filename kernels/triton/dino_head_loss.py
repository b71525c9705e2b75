"""DINO's and iBOT's losses with the prototype layers inside.

The forward pass works on a slab of samples at a time, within the memory budget, and forms the gradients
there and then. The backward pass only scales them. Computing all logits again going backward would cost
4V + 2G products where eager PyTorch has 3V + G.

cuBLAS computes the teacher's logits and both gradients. There are two designs for the student's logits:
- "stored": cuBLAS writes them, and both passes of head_slab.py read them. That is 3V + G products.
- "recomputed": both passes compute them in registers. That is 4V + G, and about half the memory traffic.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.backends.tuning.designs import Cost, Problem, designs
from tilefuse.kernels import head_slab
from tilefuse.kernels.distillation import as_row, load_row, pairing
from tilefuse.kernels.launch import Settings, Table, block_size, ceil_div, launch
from tilefuse.kernels.matmul import add_matmul, matmul_into
from tilefuse.kernels.splits import check_counts, slab_length
from tilefuse.kernels.tiles import Matrix, Scalar, block_range, load, load_scalar, matrix, store
from tilefuse.utils.dtypes import empty_float32

_MIN_ROWS = 128  # the minimum number of student rows in a slab
_COPY = Table(Settings(4, 1))
_FINISH = Table(Settings(4, 1, BLOCK_M=16))


def forward_with_gradients(
    student: Tensor,
    student_weight: Tensor,
    teacher: Tensor,
    teacher_weight: Tensor,
    center: Tensor,
    student_temperature: Scalar,
    teacher_temperature: Scalar,
    sample_weights: Tensor | None,
    skip_same: bool,
    divisor: int,
    needs: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The loss, the teacher's mean logits, and unscaled float32 gradients (B·V, D) and (K, D)."""
    (views, batch, width), teacher_views, prototypes = student.shape, teacher.shape[0], center.shape[0]
    check_counts(rows=(views + teacher_views) * batch, prototypes=prototypes)
    sizes = views, teacher_views, batch, prototypes, width, teacher.shape[2], teacher.itemsize
    # With fewer gradients, one more product would be too large a part of the work.
    stored = not all(needs) or _designs(student, *sizes)[0] == "stored"
    sample_bytes = prototypes * (
        (stored + any(needs)) * views * student.itemsize + teacher_views * teacher.itemsize
    )
    length = _samples_in_slab(stored, views, batch, sample_bytes)

    student_rows, teacher_rows = _rows_by_sample(student, teacher)
    student_weight, teacher_weight = student_weight.contiguous(), teacher_weight.contiguous()
    weight, teacher_columns = None if stored else matrix(student_weight), teacher_weight.T
    options = as_row(center), (student_temperature, teacher_temperature), pairing(student, teacher, skip_same)
    grad_rows = empty_float32(student, batch * views, width) if needs[0] else None
    grad_weight = empty_float32(student, prototypes, width) if needs[1] else None

    def add_slab(first: int, losses: Tensor | None) -> Tensor:
        features = _slab(student_rows, first * views, length * views)
        teacher_logits = torch.mm(
            _slab(teacher_rows, first * teacher_views, length * teacher_views), teacher_columns
        )
        source = torch.mm(features, student_weight.T) if stored else features
        arguments = _by_view(source, views), weight, _by_view(teacher_logits, teacher_views), *options
        grad_logits = student.new_empty(features.shape[0], prototypes) if any(needs) else None
        new_losses = head_slab.loss_and_gradient(
            *arguments,
            head_slab.row_statistics(*arguments),
            None if sample_weights is None else _slab(sample_weights, first, length).contiguous(),
            losses,
            None if grad_logits is None else _by_view(grad_logits, views),
        )
        if grad_logits is not None and grad_rows is not None:
            matmul_into(_slab(grad_rows, first * views, length * views), grad_logits, student_weight)
        if grad_logits is not None and grad_weight is not None:
            (matmul_into if losses is None else add_matmul)(grad_weight, grad_logits.T, features)
        return new_losses

    *others, last = range(0, batch, length)
    losses = add_slab(last, None)  # the shortest goes first, so that later ones have room for its partials
    for first in others:
        losses = add_slab(first, losses)
    return *_finish(losses, divisor, teacher_rows, teacher_weight), grad_rows, grad_weight


def scale_gradients(
    grad: Tensor,
    student: Tensor,
    student_weight: Tensor,
    teacher: Tensor,
    teacher_weight: Tensor,
    center: Tensor,
    student_temperature: Scalar,
    teacher_temperature: Scalar,
    sample_weights: Tensor | None,
    grad_rows: Tensor | None,
    grad_weight: Tensor | None,
    skip_same: bool,
    divisor: int,
    foreseen: Sequence[bool],
    needs: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None]:
    if (needs[0] and not foreseen[0]) or (needs[1] and not foreseen[1]):  # a graph traced with no gradients
        inputs = student, student_weight, teacher, teacher_weight, center
        _, _, grad_rows, grad_weight = forward_with_gradients(
            *inputs, student_temperature, teacher_temperature, sample_weights, skip_same, divisor, needs
        )
    views, copies = student.shape[0], []
    student_result = weight_result = None
    if needs[0] and grad_rows is not None:
        student_result = student.new_empty(student.shape)
        copies.append((_by_view(grad_rows, views), matrix(student_result), grad_rows.shape[0]))
    if needs[1] and grad_weight is not None:
        weight_result = student_weight.new_empty(student_weight.shape)
        copies.append((matrix(grad_weight), matrix(weight_result), grad_weight.shape[0]))
    if copies:
        scale = head_slab.gradient_scale(student.dtype, teacher.shape[0])
        _copy(copies, grad, divisor * scale, student_temperature)
    return student_result, weight_result


@designs("dino_head_loss")
def _designs(problem: Problem) -> dict[str, Cost]:
    views, teacher_views, batch, prototypes, width, teacher_width, teacher_itemsize = problem.sizes
    student_bytes = prototypes * views * problem.itemsize  # of one sample's logits
    teacher_bytes = prototypes * teacher_views * teacher_itemsize
    product = 2 * views * batch * prototypes * width
    eager = 3 * product + 2 * teacher_views * batch * prototypes * teacher_width
    # Each slab reads the prototypes, and adds to their float32 gradient.
    slab_bytes = prototypes * (width * (2 * problem.itemsize + 8) + teacher_width * teacher_itemsize)

    slabs = ceil_div(batch, _samples_in_slab(True, views, batch, 2 * student_bytes + teacher_bytes))
    costs = {"stored": Cost(7 * slabs, eager, slabs * slab_bytes + 3 * batch * student_bytes)}
    length = _samples_in_slab(False, views, batch, student_bytes + teacher_bytes)
    if problem.exact or length * (student_bytes + teacher_bytes) > problem.budget:
        return costs

    def padded_product(rows: int, tile: dict[str, int]) -> int:
        blocks = tile["BLOCK_M"], tile["BLOCK_N"], head_slab.block_k(problem.itemsize)
        m, n, k = (
            ceil_div(x, block) * block for x, block in zip((rows, prototypes, width), blocks, strict=True)
        )
        return 2 * m * n * k

    whole, rest = divmod(batch, length)
    flops = eager - product + views * padded_product(batch, head_slab.LOSS_TILE)
    flops += whole * padded_product(views * length, head_slab.STATISTICS_TILE)
    flops += padded_product(views * rest, head_slab.STATISTICS_TILE)
    slabs = ceil_div(batch, length)
    traffic = slabs * (slab_bytes + prototypes * width * problem.itemsize)
    return costs | {"recomputed": Cost(6 * slabs, flops, traffic, needs_timing=6 * flops > 8 * eager)}


def _samples_in_slab(stored: bool, views: int, batch: int, sample_bytes: int) -> int:
    if stored:
        return min(batch, max(slab_length(batch, sample_bytes, 1), ceil_div(_MIN_ROWS, views)))
    return slab_length(batch, sample_bytes, head_slab.LOSS_TILE["BLOCK_M"])


def _slab(rows: Tensor, first: int, length: int) -> Tensor:
    """`rows[first : first + length]`, which spares a lone slab the cost of a view."""
    return rows if length == rows.shape[0] else rows[first : first + length]


def _by_view(rows: Tensor, views: int) -> Matrix:
    """(B·V, D), where each sample's views are neighbours, as a Matrix (V, B, D)."""
    (count, width), (row_stride, column_stride) = rows.shape, rows.stride()
    return Matrix(rows, count // views, width, views * row_stride, column_stride, row_stride)


def _rows_by_sample(student: Tensor, teacher: Tensor) -> list[Tensor]:
    """Each (V, B, D) as (B·V, D), so that a slab of samples is one matrix to cuBLAS."""
    if student.shape[0] == teacher.shape[0] == 1 and student.is_contiguous() and teacher.is_contiguous():
        return [student[0], teacher[0]]
    results, copies = [], []
    for features in (student, teacher):
        views, batch, width = features.shape
        results.append(features.new_empty(batch * views, width))
        copies.append((matrix(features), _by_view(results[-1], views), batch * views))
    _copy(copies, None, None, None)
    return results


def _copy(
    copies: list[tuple[Matrix, Matrix, int]],
    grad: Tensor | None,
    divisor: float | None,
    temperature: Scalar | None,
) -> None:
    """Copies each (source, target, rows of all views) in one launch, times grad / divisor / temperature."""
    sources, targets, counts = zip(*copies, strict=True)
    width = max(source.columns for source in sources)
    columns = block_size(width, 256)
    grid = ceil_div(max(counts), 2048 // columns), ceil_div(width, columns)
    arguments = sources, targets, counts, grad, divisor, temperature
    launch(_copy_kernel, grid, _COPY, *arguments, BLOCK_M=2048 // columns, BLOCK_N=columns)


def _finish(losses: Tensor, divisor: int, teacher_rows: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The loss from its partials, and the mean of the teacher's logits, which is the logits of its mean."""
    prototypes, width = weight.shape
    loss, mean_logits = empty_float32(losses), empty_float32(losses, prototypes)
    launch(
        _finish_kernel,
        lambda settings: (1 + ceil_div(prototypes, settings["BLOCK_M"]),),
        _FINISH,
        *(as_row(losses), float(divisor), loss),
        *(matrix(weight), as_row(teacher_rows.mean(0, dtype=torch.float32)), mean_logits),
        BLOCK_K=block_size(width, 128),
    )
    return loss, mean_logits


@triton.jit
def _copy_kernel(
    sources: tl.tuple,
    targets: tl.tuple,
    counts: tl.tuple,
    grad: tl.tensor,
    divisor: float,
    temperature: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    rows, columns = block_range(tl.program_id(0), BLOCK_M), block_range(tl.program_id(1), BLOCK_N)
    for index in tl.static_range(len(sources)):
        if tl.program_id(0) * BLOCK_M < counts[index]:
            view = (rows // sources[index].rows)[:, None]
            samples = tl.where(rows < counts[index], rows % sources[index].rows, sources[index].rows)
            tile = load(sources[index], samples, columns, view).to(tl.float32)
            if grad is not None:
                tile *= tl.div_rn(tl.div_rn(tl.load(grad), load_scalar(divisor)), load_scalar(temperature))
            store(targets[index], samples, columns, tile, view)


@triton.jit
def _finish_kernel(
    losses: Matrix,
    divisor: float,
    loss: tl.tensor,
    weight: Matrix,
    mean: Matrix,
    mean_logits: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The first program sums the loss. The others multiply `weight` by `mean`."""
    if tl.program_id(0) == 0:
        sums = tl.zeros((1, 2048), tl.float32)
        for step in range(tl.cdiv(losses.columns, 2048)):
            sums += load_row(losses, block_range(step, 2048))
        tl.store(loss, tl.div_rn(tl.sum(sums), load_scalar(divisor)))
    else:
        rows = block_range(tl.program_id(0) - 1, BLOCK_M)
        total = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
        for step in range(tl.cdiv(weight.columns, BLOCK_K)):
            columns = block_range(step, BLOCK_K)
            total += load(weight, rows, columns).to(tl.float32) * load_row(mean, columns)
        tl.store(mean_logits + rows, tl.sum(total, 1), mask=rows < weight.rows)
