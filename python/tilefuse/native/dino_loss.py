from torch import Tensor

from tilefuse import _C
from tilefuse.native.runtime import array, empty


def forward(
    student: Tensor,
    teacher: Tensor,
    center: Tensor,
    student_temperature: Tensor,
    teacher_temperature: Tensor,
    skip_same: bool,
) -> tuple[Tensor, ...]:
    views, batch, _ = student.shape
    outputs = empty((batch,)), empty((2, views + teacher.shape[0], batch))
    temperatures = student_temperature.item(), teacher_temperature.item()
    _C.dino_loss_forward(
        *map(array, (student, teacher, center)), *temperatures, skip_same, *map(array, outputs)
    )
    return outputs


def backward(
    grad: Tensor,
    student: Tensor,
    teacher: Tensor,
    center: Tensor,
    student_temperature: Tensor,
    teacher_temperature: Tensor,
    statistics: Tensor,
    skip_same: bool,
) -> Tensor:
    grad_student = empty(student.shape, student.dtype)
    inputs = map(array, (grad, student, teacher, center))
    temperatures = student_temperature.item(), teacher_temperature.item()
    _C.dino_loss_backward(*inputs, *temperatures, array(statistics), skip_same, array(grad_student))
    return grad_student
