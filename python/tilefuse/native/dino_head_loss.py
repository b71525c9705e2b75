from collections.abc import Sequence

from torch import Tensor

from tilefuse import _C
from tilefuse.native.runtime import array, empty, gradient


def forward(
    student: Tensor,
    student_weight: Tensor,
    teacher: Tensor,
    teacher_weight: Tensor,
    center: Tensor,
    student_temperature: Tensor,
    teacher_temperature: Tensor,
    skip_same: bool,
) -> tuple[Tensor, ...]:
    views, batch, _ = student.shape
    outputs = empty((batch,)), empty(center.shape), empty((2, views + teacher.shape[0], batch))
    inputs = map(array, (student, student_weight, teacher, teacher_weight, center))
    temperatures = student_temperature.item(), teacher_temperature.item()
    _C.dino_head_loss_forward(*inputs, *temperatures, skip_same, *map(array, outputs))
    return outputs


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
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    grads = tuple(map(gradient, (student, student_weight), needs))
    inputs = map(array, (grad, student, student_weight, teacher, teacher_weight, center))
    temperatures = student_temperature.item(), teacher_temperature.item()
    _C.dino_head_loss_backward(*inputs, *temperatures, array(statistics), skip_same, *map(array, grads))
    return grads
