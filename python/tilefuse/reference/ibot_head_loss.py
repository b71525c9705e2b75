import torch
from torch import Tensor

from tilefuse.reference.distillation import mean_logits
from tilefuse.reference.ibot_loss import ibot_loss
from tilefuse.reference.precision import unit_rows
from tilefuse.utils.distributed import global_mean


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
    """The prototype layers, then iBOT's loss. See `tilefuse.ibot_head_loss`."""
    if normalize_prototypes:
        student_weight, teacher_weight = unit_rows(student_weight), unit_rows(teacher_weight)
    teacher_logits = teacher @ teacher_weight.T
    loss = ibot_loss(
        student @ student_weight.T,
        teacher_logits,
        center,
        mask,
        student_temperature=student_temperature,
        teacher_temperature=teacher_temperature,
        group=group,
    )
    return loss, global_mean(mean_logits(teacher_logits), teacher.shape[0], group)
