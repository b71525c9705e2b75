from torch import Tensor

from tilefuse import _C
from tilefuse.backends.native.runtime import empty, scalar


def forward(
    student: Tensor,
    teacher: Tensor,
    center: Tensor,
    student_temperature: Tensor,
    teacher_temperature: Tensor,
    skip_same: bool,
    divisor: int | None,
) -> tuple[Tensor, ...]:
    views, batch, _ = student.shape
    sums, statistics = None if divisor else empty((batch,)), empty((2, views + teacher.shape[0], batch))
    temperatures = student_temperature.item(), teacher_temperature.item()
    total = _C.dino_loss_forward(student, teacher, center, *temperatures, skip_same, sums, statistics)
    return scalar(total / (divisor or 1)) if sums is None else sums, statistics


def backward(
    grad: Tensor,
    student: Tensor,
    teacher: Tensor,
    center: Tensor,
    student_temperature: Tensor,
    teacher_temperature: Tensor,
    statistics: Tensor,
    skip_same: bool,
    divisor: int | None,
) -> Tensor:
    grad_student = empty(student.shape, student.dtype)
    inputs = student, teacher, center, student_temperature.item(), teacher_temperature.item()
    _C.dino_loss_backward(grad, 1 / (divisor or 1), *inputs, statistics, skip_same, grad_student)
    return grad_student
