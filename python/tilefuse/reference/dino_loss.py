import torch
from torch import Tensor

from tilefuse.reference.distillation import cross_entropies
from tilefuse.utils.distributed import ddp_mean
from tilefuse.utils.sizes import smaller


def dino_loss(
    student: Tensor,
    teacher: Tensor,
    center: Tensor,
    *,
    student_temperature: float | Tensor = 0.1,
    teacher_temperature: float | Tensor = 0.04,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """DINO's loss from whole softmaxes. See `tilefuse.dino_loss`."""
    sums = cross_entropies(student, teacher, center, student_temperature, teacher_temperature, skip_same=True)
    return mean_over_pairs(sums, student.shape[0], teacher.shape[0], group)


def mean_over_pairs(
    sums: Tensor, student_views: int, teacher_views: int, group: "torch.distributed.ProcessGroup | None"
) -> Tensor:
    """The loss, from each sample's sum over its pairs of different views."""
    return ddp_mean(sums.sum(), sums.shape[0] * pair_count(student_views, teacher_views), group)


def pair_count(student_views: int, teacher_views: int) -> int:
    return student_views * teacher_views - smaller(student_views, teacher_views)
