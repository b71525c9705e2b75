import torch
from torch import Tensor

from tilefuse.reference.distillation import cross_entropies
from tilefuse.utils.distributed import ddp_mean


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
    """iBOT's loss from whole softmaxes. See `tilefuse.ibot_loss`."""
    temperatures = student_temperature, teacher_temperature
    losses = cross_entropies(student[None], teacher[None], center, *temperatures, skip_same=False)
    return mean_over_images(losses, mask, group)


def mean_over_images(
    losses: Tensor, mask: Tensor | None, group: "torch.distributed.ProcessGroup | None"
) -> Tensor:
    """The loss from the patches' losses (N,). No shape depends on the mask, so nothing synchronises."""
    if mask is None:
        return ddp_mean(losses.sum(), losses.shape[0], group)
    counts = mask.flatten(1).count_nonzero(1)
    patches = torch.arange(losses.shape[0], device=losses.device)
    images = torch.searchsorted(counts.cumsum(0)[:-1], patches, right=True)
    return ddp_mean((losses / counts[images]).sum(), mask.shape[0], group)
