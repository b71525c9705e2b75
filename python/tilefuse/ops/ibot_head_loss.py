import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks, distillation_checks
from tilefuse.ops.dino_head_loss import from_features, weighted_from_features
from tilefuse.ops.ibot_loss import ibot_loss, patch_weights
from tilefuse.ops.library import detached
from tilefuse.ops.prototypes import prototype_logits, unit_prototypes, worth_scaling_logits
from tilefuse.reference.distillation import mean_logits
from tilefuse.reference.ibot_loss import mean_over_images
from tilefuse.utils.distributed import ddp_mean, global_mean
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
    normalize_prototypes: bool = False,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> tuple[Tensor, Tensor]:
    """iBOT's loss fused with the prototype layer, without storing the logits or their gradient.

    This is `ibot_loss(student @ student_weight.T, teacher @ teacher_weight.T, center, mask)`. The features
    are not normalised, and there is no bias. Only `student` and `student_weight` get gradients. The backward
    pass may read `teacher`, `teacher_weight` and `center` again: update them afterwards, or out of place. It
    uses memory as `dino_head_loss` does.

    Paper: Zhou et al., 2022, "iBOT: Image BERT Pre-Training with Online Tokenizer".

    Args:
        student: (N, D), the features of the masked patches only, in the order of `features[mask]`.
        teacher: (N, E), likewise. E need not equal D.
        student_weight: (K, D), the student's prototypes, in the dtype of `student`.
        teacher_weight: (K, E), the teacher's prototypes, in the dtype of `teacher`.
        center: (K,), in any floating-point dtype.
        mask: as in `ibot_loss`.
        student_temperature: as in `dino_loss`.
        teacher_temperature: as in `dino_loss`.
        normalize_prototypes: as in `dino_head_loss`.
        group: as in `dino_loss`.

    Returns:
        The loss, and `teacher_mean` (K,) for updating the centre: the mean of the teacher's logits, over
        all ranks with `group`, and with no gradient. Both are float32 (float64 for float64 inputs), and 0
        if N = 0.

    Example:
        >>> import torch, tilefuse
        >>> student, teacher = torch.randn(5, 16), torch.randn(5, 16)
        >>> weight, center = torch.randn(100, 16) / 16, torch.zeros(100)
        >>> loss, teacher_mean = tilefuse.ibot_head_loss(student, teacher, weight, weight, center)
        >>> torch.allclose(loss, tilefuse.ibot_loss(student @ weight.T, teacher @ weight.T, center))
        True
    """
    arguments = checks.Arguments()
    arguments.floats("student", student, "N", "D")
    arguments.floats("teacher", teacher, "N", "E")
    arguments.floats("student_weight", student_weight, "K", "D")
    arguments.floats("teacher_weight", teacher_weight, "K", "E")
    arguments.floats("center", center, "K")
    distillation_checks.check_mask(arguments, mask)
    temperatures = distillation_checks.temperatures(student_temperature, teacher_temperature, student)
    student, student_weight = matmul_operands(student=student, student_weight=student_weight)
    teacher, teacher_weight = matmul_operands(
        teacher=detached(teacher), teacher_weight=detached(teacher_weight)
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
            normalize_prototypes=normalize_prototypes,
            group=group,
        )
    if normalize_prototypes:
        if worth_scaling_logits(student, student_weight) and worth_scaling_logits(teacher, teacher_weight):
            teacher_logits = prototype_logits(teacher, teacher_weight)
            loss = ibot_loss(
                prototype_logits(student, student_weight),
                teacher_logits,
                center,
                mask,
                student_temperature=temperatures[0],
                teacher_temperature=temperatures[1],
                group=group,
            )
            return loss, global_mean(mean_logits(teacher_logits), teacher.shape[0], group)
        student_weight, teacher_weight = unit_prototypes(student_weight), unit_prototypes(teacher_weight)
    patches = student.shape[0]
    tensors = student[None], student_weight, teacher[None], teacher_weight, detached(center), *temperatures
    if backend == "triton":
        terms = patches if mask is None else mask.shape[0]
        weights = None if mask is None else patch_weights(detached(mask), patches, 1, backend)
        loss, teacher_mean = weighted_from_features(*tensors, weights, False, terms if group is None else 1)
        if group is not None:
            loss = ddp_mean(loss, terms, group)
    else:
        divisor = patches if mask is None and group is None else None
        loss, teacher_mean = from_features(*tensors, False, divisor, backend)
        if divisor is None:
            loss = mean_over_images(loss, mask, group)
    return loss, global_mean(teacher_mean, patches, group)
