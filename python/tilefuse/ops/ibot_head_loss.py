import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks, distillation
from tilefuse.ops.library import constant
from tilefuse.reference.ibot_loss import mean_over_images
from tilefuse.utils.distributed import mean_share, whole_mean
from tilefuse.utils.dtypes import matmul_operands


def ibot_head_loss(
    student: Tensor,
    teacher: Tensor,
    student_weight: Tensor,
    teacher_weight: Tensor,
    center: Tensor,
    mask: Tensor | None = None,
    *,
    student_temperature: float | Tensor = 0.1,
    teacher_temperature: float | Tensor = 0.04,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> tuple[Tensor, Tensor]:
    """`ibot_loss(student @ student_weight.T, teacher @ teacher_weight.T, center, mask)`, without the logits.

    Args:
        student, teacher: (N, D) and (N, E), the masked patches' features. Nothing is normalised.
        student_weight, teacher_weight: the prototypes, (K, D) and (K, E).
        center: (K,). The backward pass reads it and `teacher_weight`, so update them afterwards.
        mask, student_temperature, teacher_temperature, group: as in `ibot_loss`.

    Returns:
        The loss, and the mean (K,) of the teacher's logits, over all ranks with `group`. Both are float32
        (float64 for float64 inputs), and 0 if no patch is masked.
    """
    arguments = checks.Arguments()
    arguments.floats("student", student, "N", "D")
    arguments.floats("teacher", teacher, "N", "E")
    arguments.floats("student_weight", student_weight, "K", "D")
    arguments.floats("teacher_weight", teacher_weight, "K", "E")
    arguments.floats("center", center, "K")
    distillation.check_mask(arguments, mask)
    temperatures = distillation.temperatures(student_temperature, teacher_temperature, student)
    student, student_weight = matmul_operands(student=student, student_weight=student_weight)
    teacher, teacher_weight = matmul_operands(
        teacher=constant(teacher), teacher_weight=constant(teacher_weight)
    )

    backend = backends.choose("ibot_head_loss", student, teacher, center)
    if backend == "reference":
        return reference.ibot_head_loss(
            student,
            teacher,
            student_weight,
            teacher_weight,
            center,
            mask,
            student_temperature=temperatures[0],
            teacher_temperature=temperatures[1],
            group=group,
        )
    patches = student.shape[0]
    tensors = student[None], student_weight, teacher[None], teacher_weight, constant(center), *temperatures
    if backend == "triton":
        terms = patches if mask is None else mask.shape[0]
        weights = None if mask is None else distillation.patch_weights(constant(mask), patches, 1, backend)
        loss, teacher_mean = distillation.weighted_from_features(
            *tensors, weights, False, terms if group is None else 1
        )
        if group is not None:
            loss = mean_share(loss, terms, group)
    else:
        divisor = patches if mask is None and group is None else None
        loss, teacher_mean = distillation.from_features(*tensors, False, divisor, backend)
        if divisor is None:
            loss = mean_over_images(loss, mask, group)
    return loss, whole_mean(teacher_mean, patches, group)
