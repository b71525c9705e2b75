from collections.abc import Sequence
from functools import partial

from torch import Tensor

from tilefuse import _C
from tilefuse.backends.native.runtime import empty, gradient, scalar


def forward(
    student: Tensor,
    student_weight: Tensor,
    teacher: Tensor,
    teacher_weight: Tensor,
    center: Tensor,
    student_temperature: Tensor,
    teacher_temperature: Tensor,
    skip_same: bool,
    divisor: int | None,
    keep: bool = False,
) -> tuple[Tensor, ...]:
    views, batch, _ = student.shape
    sums = None if divisor else empty((batch,))
    outputs = empty(center.shape), empty((2 + keep * center.shape[0], views + teacher.shape[0], batch))
    inputs = student, student_weight, teacher, teacher_weight, center
    temperatures = student_temperature.item(), teacher_temperature.item()
    total = _C.dino_head_loss_forward(*inputs, *temperatures, skip_same, sums, *outputs)
    return scalar(total / (divisor or 1)) if sums is None else sums, *outputs


forward_keeping = partial(forward, keep=True)


def backward(
    grad: Tensor,
    student: Tensor,
    student_weight: Tensor,
    teacher: Tensor,
    teacher_weight: Tensor,
    center: Tensor,
    student_temperature: Tensor,
    teacher_temperature: Tensor,
    statistics: Tensor,
    skip_same: bool,
    divisor: int | None,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    grads = tuple(map(gradient, (student, student_weight), needs))
    inputs = grad, 1 / (divisor or 1), student, student_weight, teacher, teacher_weight, center
    temperatures = student_temperature.item(), teacher_temperature.item()
    _C.dino_head_loss_backward(*inputs, *temperatures, statistics, skip_same, *grads)
    return grads
