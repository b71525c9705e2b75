"""iBOT's loss on masked patches, with its centre."""

from typing import Any

import torch
from torch import Tensor, nn

from tilefuse.nn.center import Center, ema_with_mean, is_validation
from tilefuse.ops.ibot_head_loss import ibot_head_loss
from tilefuse.ops.ibot_loss import ibot_loss
from tilefuse.utils.checks import check_integer
from tilefuse.utils.distributed import group_or_world


class IBOTPatchLoss(nn.Module):
    """iBOT's loss with its running centre. A drop-in for lightly's `IBOTPatchLoss`, on `tilefuse.ibot_loss`.

    The centre is updated as in `DINOLoss`, and the differences from lightly are the same. Also, with no
    masked patch the centre stays as it is, where lightly's becomes NaN. `from_features` fuses the prototype
    layer as well.

    Paper: Zhou et al., 2022, "iBOT: Image BERT Pre-Training with Online Tokenizer".

    Args:
        output_dim: K, the number of prototypes.
        teacher_temp: the teacher's temperature.
        student_temp: the student's temperature.
        center_mode: only "mean".
        center_momentum: the momentum of the centre's moving average.
        group: the process group that has one centre. By default all ranks, if torch.distributed is
            initialised.

    Attributes:
        center: a module whose `value` is the centre, (1, K).

    Example:
        >>> import torch
        >>> from tilefuse.nn import IBOTPatchLoss
        >>> mask = torch.tensor([[True, False, True], [False, True, False]])
        >>> teacher, student = torch.randn(2, 3, 100), torch.zeros(2, 3, 100)  # (B, L, K)
        >>> round(IBOTPatchLoss(100)(teacher[mask], student[mask], mask).item(), 3)  # log(100)
        4.605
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
        """Returns the mean over the images of each image's mean cross-entropy.

        Args:
            teacher_out: (N, K), the logits of the masked patches, in the order of `logits[mask]`.
            student_out: (N, K), likewise.
            mask: (B, H, W) or (B, L), true at those N patches.
            teacher_temp: the teacher's temperature for this call.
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
        """Like `forward` on `features @ weight.T`, but without storing the logits: see `ibot_head_loss`.

        The backward pass reads `teacher_weight`, so update the teacher after it, or before this call.

        Args:
            teacher_features: (N, E), the input of the teacher's prototype layer at the masked patches.
            student_features: (N, D).
            teacher_weight: (K, E), that layer's weight.
            student_weight: (K, D).
            mask: as in `forward`.
            teacher_temp: as in `forward`.
        """
        center = self.center
        sides = student_features, teacher_features, student_weight, teacher_weight
        loss, mean = ibot_head_loss(*sides, center.value.flatten(), mask, **self._options(teacher_temp))
        if not is_validation(self, loss):
            patches = teacher_features.shape[0]
            center.center = ema_with_mean(center.value, mean, patches, center.momentum, center.group)
        return loss

    def extra_repr(self) -> str:
        return f"{self.center.size[1]}, teacher_temp={self.teacher_temp}, student_temp={self.student_temp}"

    def _options(self, teacher_temp: float | Tensor | None) -> dict[str, Any]:
        return {
            "student_temperature": self.student_temp,
            "teacher_temperature": self.teacher_temp if teacher_temp is None else teacher_temp,
            "group": group_or_world(self.center.group),
        }
