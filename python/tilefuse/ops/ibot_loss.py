import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks, distillation
from tilefuse.ops.library import constant
from tilefuse.reference.ibot_loss import mean_over_images


def ibot_loss(
    student: Tensor,
    teacher: Tensor,
    center: Tensor,
    mask: Tensor | None = None,
    *,
    student_temperature: float | Tensor = 0.1,
    teacher_temperature: float | Tensor = 0.04,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """`F.cross_entropy(student / ts, ((teacher - center) / tt).softmax(-1))` on masked patches.

    No softmax is stored, and no gradient reaches the teacher, the centre or the temperatures.

    Args:
        student, teacher: (N, K), the logits of the masked patches alone, as `logits[mask]` orders them.
        center: (K,). The backward pass reads it, so update it out of place, or afterwards.
        mask: (B, L) or (B, H, W), bool or 0 and 1, true at the N patches. With it, the loss is the mean over
            the B images of each one's mean, and an image with no masked patch counts as 0. Without it, the
            loss is the mean over the patches.
        student_temperature, teacher_temperature, group: as in `dino_loss`.

    Returns:
        The loss, in float32 (float64 for float64 inputs). It is 0 if no patch is masked.
    """
    arguments = checks.Arguments()
    arguments.floats("student", student, "N", "K")
    arguments.floats("teacher", teacher, "N", "K")
    arguments.floats("center", center, "K")
    distillation.check_mask(arguments, mask)
    temperatures = distillation.temperatures(student_temperature, teacher_temperature, student)

    backend = backends.choose("ibot_loss", student, teacher, center)
    if backend == "reference":
        return reference.ibot_loss(
            student,
            teacher,
            center,
            mask,
            student_temperature=temperatures[0],
            teacher_temperature=temperatures[1],
            group=group,
        )
    divisor = student.shape[0] if mask is None and group is None else None
    teaching = constant(teacher)[None], constant(center), *temperatures
    losses, _ = distillation.from_logits(student[None], *teaching, False, divisor, backend)
    if backend == "triton" and mask is not None and group is None:  # in a third of the launches
        return losses.dot(
            distillation.patch_weights(constant(mask), student.shape[0], mask.shape[0], backend)
        )
    return mean_over_images(losses, mask, group) if divisor is None else losses
