"""DINO's and iBOT's losses with the prototype layers inside.

The forward pass keeps the logits in registers. The backward pass computes them again, for a slab of the
prototypes at a time, and writes their gradient into one small buffer that two matrix products then read.
Summing those products in registers would compute the logits once more for each gradient and 256 columns.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.distillation import by_sample, cross_entropies, network, reduced, write_gradient
from tilefuse.kernels.launch import Settings, Table, block_size, ceil_div, launch
from tilefuse.kernels.matmul import matmul_float32
from tilefuse.kernels.tiles import Matrix, Scalar, block_range, load, matrix

SLAB_BYTES = 32 * 2**20
LEAST_SLAB = (
    512  # prototypes. With fewer, adding up the features' gradient would cost more than the products.
)

_FLOAT32 = Table(Settings(8, 2, ROWS=64, STREAM=32))
_SMALL = Settings(4, 3, ROWS=64, STREAM=64)
_TALL = Table(_SMALL, sm_89=Settings(8, 3, ROWS=128, STREAM=64))
_SQUARE = Table(_SMALL, sm_89=_TALL.entries["sm_89"], sm_90=Settings(8, 3, ROWS=128, STREAM=128))
_FEW_ROWS = Table(_SMALL, sm_89=Settings(8, 3, ROWS=64, STREAM=128))
_MEAN = Table(Settings(4, 1, ROWS=16))


def forward(
    student: Tensor,
    student_weight: Tensor,
    teacher: Tensor,
    teacher_weight: Tensor,
    center: Tensor,
    student_temperature: Scalar,
    teacher_temperature: Scalar,
    skip_same: bool,
    divisor: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    sums, statistics = cross_entropies(
        network(student, student_weight, student_temperature),
        network(teacher, teacher_weight, teacher_temperature),
        center,
        skip_same,
        _table(student, teacher, len(student) * len(teacher) * student.shape[1], _SQUARE),
        tile={},
    )
    return reduced(sums, divisor), _mean_logits(teacher, teacher_weight), statistics


def backward(
    grad: Tensor,
    student: Tensor,
    student_weight: Tensor,
    teacher: Tensor,
    teacher_weight: Tensor,
    center: Tensor,
    student_temperature: Scalar,
    teacher_temperature: Scalar,
    statistics: Tensor,
    skip_same: bool,
    divisor: int | None,
    needs: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None]:
    grad = by_sample(grad, student.shape[1], divisor)
    # A loop over views keeps the targets in registers, and leaves no room for a square tile.
    table = _table(student, teacher, student.shape[1], _SQUARE if len(student) == 1 else _TALL)
    unit = None
    if student.dtype == torch.float16:
        # The logits' gradient may lie far outside float16's range, so it counts in a unit that fits it in.
        unit = (grad.abs().amax() / student_temperature * (len(teacher) * 2.0**-15)).clamp_min(1e-30)
        grad = grad / unit
    grad, features = grad.contiguous(), student.flatten(0, 1).contiguous()
    length = _slab_length(features, len(center))
    buffer = student.new_empty(*student.shape[:2], length)
    grad_features = None
    grad_weight = student_weight.new_empty(student_weight.shape) if needs[1] else None

    for first in range(0, len(center), length):
        slab = slice(first, first + length)
        weight = student_weight[slab].contiguous()
        networks = (
            network(student, weight, student_temperature),
            network(teacher, teacher_weight[slab], teacher_temperature),
        )
        slopes = buffer[:, :, : len(weight)]
        write_gradient(slopes, grad, *networks, center[slab], statistics, skip_same, table, tile={})
        slopes = slopes.flatten(0, 1)
        if needs[0]:
            part = matmul_float32(slopes, weight)
            grad_features = part if grad_features is None else grad_features.add_(part)
            del part
        if grad_weight is not None and unit is not None:
            torch.mul(matmul_float32(slopes.T, features), unit, out=grad_weight[slab])
        elif grad_weight is not None:
            torch.mm(slopes.T, features, out=grad_weight[slab])

    if grad_features is None:
        return None, grad_weight
    if unit is not None:
        grad_features *= unit
    return grad_features.to(student.dtype).view(student.shape), grad_weight


def _table(student: Tensor, teacher: Tensor, rows: int, usual: Table) -> Table:
    if torch.float32 in (student.dtype, teacher.dtype):
        return _FLOAT32
    return _FEW_ROWS if rows <= 64 else usual


def _slab_length(features: Tensor, prototypes: int) -> int:
    """How many prototypes a slab has. In float16, each also has a float32 row of the weight's gradient."""
    count, width = features.shape
    each = count * features.itemsize + (4 * width if features.dtype == torch.float16 else 0)
    return min(prototypes, max(LEAST_SLAB, SLAB_BYTES // each // 128 * 128))


def _mean_logits(features: Tensor, weight: Tensor) -> Tensor:
    """The mean of the logits is the logits of the mean."""
    mean = features.mean((0, 1), dtype=torch.float32).contiguous()
    logits = mean.new_empty(len(weight))
    launch(
        _mean_logits_kernel,
        lambda settings: (ceil_div(len(weight), settings["ROWS"]),),
        _MEAN,
        matrix(weight),
        matrix(mean[None]),
        logits,
        WIDTH=block_size(len(mean), 128),
    )
    return logits


@triton.jit
def _mean_logits_kernel(
    weight: Matrix, mean: Matrix, logits: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    rows = block_range(tl.program_id(0), ROWS)
    total = tl.zeros((ROWS, WIDTH), tl.float32)
    for step in range(tl.cdiv(weight.columns, WIDTH)):
        columns = block_range(step, WIDTH)
        total += load(weight, rows, columns).to(tl.float32) * load(mean, tl.arange(0, 1), columns)
    tl.store(logits + rows, tl.sum(total, 1), mask=rows < weight.rows)
