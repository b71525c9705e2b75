"""iBOT's loss on masked patches, with its centre."""

from typing import Any

import torch
from torch import Tensor, nn

from tilefuse.nn.center import Center, is_validation, toward_mean
from tilefuse.ops.ibot_head_loss import ibot_head_loss
from tilefuse.ops.ibot_loss import ibot_loss
from tilefuse.utils.checks import check_integer
from tilefuse.utils.distributed import or_world


class IBOTPatchLoss(nn.Module):
    """lightly's IBOTPatchLoss, on `tilefuse.ibot_loss`. `from_features` fuses the prototype layer as well.

    The arguments, and the calls that move the centre, are as in `DINOLoss`.
    """

    def __init__(
        self,
        output_dim: int = 65536,
        teacher_temp: float = 0.04,
        student_temp: float = 0.1,
        center_mode: str = "mean",
        center_momentum: float = 0.9,
        *,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        check_integer("output_dim", output_dim, least=1)
        self.teacher_temp, self.student_temp = teacher_temp, student_temp
        self.center = Center((1, output_dim), center_mode, center_momentum, group=group)

    def forward(
        self,
        teacher_out: Tensor,
        student_out: Tensor,
        mask: Tensor,
        teacher_temp: float | Tensor | None = None,
    ) -> Tensor:
        """The mean over the images of each one's mean cross-entropy.

        Args:
            teacher_out, student_out: (N, K), the masked patches' logits, as `logits[mask]` orders them.
            mask: (B, H, W) or (B, L), true at those N patches.
            teacher_temp: this call's temperature for the teacher.
        """
        options = self._options(teacher_temp)
        loss = ibot_loss(student_out, teacher_out, self.center.value.flatten(), mask, **options)
        if not is_validation(self, loss):
            self.center.update(teacher_out)
        return loss

    def from_features(
        self,
        teacher_features: Tensor,
        student_features: Tensor,
        teacher_weight: Tensor,
        student_weight: Tensor,
        mask: Tensor,
        teacher_temp: float | Tensor | None = None,
    ) -> Tensor:
        """The call on `features @ weight.T` of each side, (N, D) and (K, D), by `ibot_head_loss`.

        The backward pass reads `teacher_weight`, so update the teacher afterwards, or before this call.
        """
        center = self.center
        sides = student_features, teacher_features, student_weight, teacher_weight
        loss, mean = ibot_head_loss(*sides, center.value.flatten(), mask, **self._options(teacher_temp))
        if not is_validation(self, loss):
            patches = teacher_features.shape[0]
            center.center = toward_mean(center.value, mean, patches, center.momentum, center.group)
        return loss

    def extra_repr(self) -> str:
        return f"{self.center.size[1]}, teacher_temp={self.teacher_temp}, student_temp={self.student_temp}"

    def _options(self, teacher_temp: float | Tensor | None) -> dict[str, Any]:
        return {
            "student_temperature": self.student_temp,
            "teacher_temperature": self.teacher_temp if teacher_temp is None else teacher_temp,
            "group": or_world(self.center.group),
        }
