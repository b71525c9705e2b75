import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks, distillation
from tilefuse.ops.library import constant
from tilefuse.reference.dino_loss import mean_over_pairs, pair_count
from tilefuse.utils.distributed import mean_share, whole_mean
from tilefuse.utils.dtypes import matmul_operands


def dino_head_loss(
    student: Tensor,
    teacher: Tensor,
    student_weight: Tensor,
    teacher_weight: Tensor,
    center: Tensor,
    *,
    student_temperature: float | Tensor = 0.1,
    teacher_temperature: float | Tensor = 0.04,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> tuple[Tensor, Tensor]:
    """`dino_loss(student @ student_weight.T, teacher @ teacher_weight.T, center)`, without the logits.

    Args:
        student: (V, B, D), the features that enter the prototype layer. Nothing is normalised.
        teacher: (G, B, E). Its width need not be the student's.
        student_weight, teacher_weight: the prototypes, (K, D) and (K, E).
        center: (K,). The backward pass reads it and `teacher_weight`, so update them afterwards.
        student_temperature, teacher_temperature, group: as in `dino_loss`.

    Returns:
        The loss, and the mean (K,) of the teacher's logits, over all ranks with `group`, which the centre
        follows. Both are float32 (float64 for float64 inputs).
    """
    arguments = checks.Arguments()
    arguments.floats("student", student, "V", "B", "D")
    arguments.floats("teacher", teacher, "G", "B", "E")
    arguments.floats("student_weight", student_weight, "K", "D")
    arguments.floats("teacher_weight", teacher_weight, "K", "E")
    arguments.floats("center", center, "K")
    distillation.check_views(student, teacher)
    temperatures = distillation.temperatures(student_temperature, teacher_temperature, student)
    student, student_weight = matmul_operands(student=student, student_weight=student_weight)
    teacher, teacher_weight = matmul_operands(
        teacher=constant(teacher), teacher_weight=constant(teacher_weight)
    )

    backend = backends.choose("dino_head_loss", student, teacher, center)
    if backend == "reference":
        return reference.dino_head_loss(
            student,
            teacher,
            student_weight,
            teacher_weight,
            center,
            student_temperature=temperatures[0],
            teacher_temperature=temperatures[1],
            group=group,
        )
    teacher_views, batch, _ = teacher.shape
    terms = batch * pair_count(student.shape[0], teacher_views)
    tensors = student, student_weight, teacher, teacher_weight, constant(center), *temperatures
    if backend == "triton":
        divisor = terms if group is None else 1
        loss, teacher_mean = distillation.weighted_from_features(*tensors, None, True, divisor)
        if group is not None:
            loss = mean_share(loss, terms, group)
    else:
        loss, teacher_mean = distillation.from_features(
            *tensors, True, terms if group is None else None, backend
        )
        if group is not None:
            loss = mean_over_pairs(loss, student.shape[0], teacher_views, group)
    return loss, whole_mean(teacher_mean, teacher_views * batch, group)
