"""DINO's loss, with its centre."""

from typing import Any

import torch
from torch import Tensor, nn

from tilefuse.nn.center import MODES, ema_with_batch, ema_with_mean, is_validation
from tilefuse.nn.stacking import Views, stack_views
from tilefuse.ops.dino_head_loss import dino_head_loss
from tilefuse.ops.dino_loss import dino_loss
from tilefuse.utils.checks import check_choice, check_integer
from tilefuse.utils.distributed import group_or_world


class DINOLoss(nn.Module):
    """DINO's loss with its running centre. A drop-in for lightly's `DINOLoss`, on `tilefuse.dino_loss`.

    After computing the loss, a call updates the centre:
    `center = center_momentum * center + (1 - center_momentum) * teacher_out.mean((0, 1))`.
    `from_features` fuses the prototype layer as well. The `dino_loss` entry of a checkpoint from DINO's own
    code loads as it is.

    Differences from lightly:

    - A call in eval mode that needs no gradient leaves the centre as it is.
    - The teacher's output gets no gradient.
    - A `student_temp` that requires a gradient raises ValueError: divide the student by it first. So does a
      temperature that is not positive.
    - Across ranks the centre follows the mean of all rows, not the mean of the ranks' means.

    As in lightly, `.to(torch.bfloat16)` rounds the centre and every later update. Leave the module in
    float32: it takes inputs of any dtype.

    Paper: Caron et al., 2021, "Emerging Properties in Self-Supervised Vision Transformers".

    Args:
        output_dim: K, the number of prototypes.
        warmup_teacher_temp: the teacher's temperature at epoch 0, in calls that pass `epoch`.
        teacher_temp: the teacher's temperature after the warm-up, and in calls that pass no `epoch`.
        warmup_teacher_temp_epochs: the length of the linear warm-up.
        student_temp: the student's temperature.
        center_momentum: the momentum of the centre's moving average.
        center_mode: only "mean".
        group: the process group that has one centre. By default all ranks, if torch.distributed is
            initialised.

    Attributes:
        center: (1, 1, K), a buffer.

    Example:
        >>> import torch
        >>> from tilefuse.nn import DINOLoss
        >>> criterion = DINOLoss(output_dim=100)
        >>> teacher, student = torch.ones(2, 4, 100), torch.zeros(6, 4, 100)  # (views, B, K)
        >>> round(criterion(teacher, student).item(), 3)  # log(100)
        4.605
        >>> criterion.center[0, 0, :2]
        tensor([0.1000, 0.1000])
    """

    center: Tensor

    def __init__(
        self,
        output_dim: int = 65536,
        warmup_teacher_temp: float = 0.04,
        teacher_temp: float = 0.04,
        warmup_teacher_temp_epochs: int = 30,
        student_temp: float = 0.1,
        center_momentum: float = 0.9,
        center_mode: str = "mean",
        *,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        check_integer("output_dim", output_dim, least=1)
        check_integer("warmup_teacher_temp_epochs", warmup_teacher_temp_epochs, least=0)
        check_choice("center_mode", center_mode, MODES)
        self.teacher_temp, self.student_temp = teacher_temp, student_temp
        self.center_momentum, self.group = center_momentum, group
        self.warmup_teacher_temp_epochs = warmup_teacher_temp_epochs
        # On the CPU whatever the default device, so that reading it does not synchronise.
        self.teacher_temp_schedule = torch.linspace(
            warmup_teacher_temp, teacher_temp, warmup_teacher_temp_epochs, device="cpu"
        )
        self.register_buffer("center", torch.zeros(1, 1, output_dim))

    def forward(
        self,
        teacher_out: Views,
        student_out: Views,
        teacher_temp: float | Tensor | None = None,
        epoch: int | None = None,
    ) -> Tensor:
        """Returns the mean cross-entropy over the pairs of different views.

        Stacked tensors are the cheapest. Views made by `tensor.chunk()` are not copied, though `chunk` copies
        their gradients. Separate tensors are copied into one, as is any list inside `torch.compile`.

        Args:
            teacher_out: logits (G, B, K), or a list of G views (B, K).
            student_out: logits (V, B, K), or a list of V views (B, K).
            teacher_temp: the teacher's temperature for this call.
            epoch: the position in the warm-up, if `teacher_temp` is None.
        """
        teacher = stack_views("teacher_out", teacher_out, self.center.shape[-1])
        student = stack_views("student_out", student_out, self.center.shape[-1])
        loss = dino_loss(student, teacher, self.center.flatten(), **self._options(teacher_temp, epoch))
        if not is_validation(self, loss):
            self.update_center(teacher)
        return loss

    def from_features(
        self,
        teacher_features: Views,
        student_features: Views,
        teacher_weight: Tensor,
        student_weight: Tensor,
        teacher_temp: float | Tensor | None = None,
        epoch: int | None = None,
    ) -> Tensor:
        """Like `forward` on `features @ weight.T`, but without storing the logits: see `dino_head_loss`.

        The backward pass reads `teacher_weight`, so update the teacher after it, or before this call.

        Args:
            teacher_features: (G, B, E), or a list of views: the input of the teacher's prototype layer.
            student_features: (V, B, D), or a list of views.
            teacher_weight: (K, E), that layer's weight.
            student_weight: (K, D).
            teacher_temp: as in `forward`.
            epoch: as in `forward`.
        """
        teacher = stack_views("teacher_features", teacher_features, "E")
        student = stack_views("student_features", student_features, "D")
        options = self._options(teacher_temp, epoch)
        loss, mean = dino_head_loss(
            student, teacher, student_weight, teacher_weight, self.center.flatten(), **options
        )
        if not is_validation(self, loss):
            self.center = ema_with_mean(self.center, mean, teacher.shape[1], self.center_momentum, self.group)
        return loss

    def update_center(self, teacher_out: Views) -> None:
        """Moves the centre towards the mean of all ranks' logits, (G, B, K) or (B, K)."""
        if isinstance(teacher_out, Tensor) and teacher_out.ndim == 2:
            teacher_out = teacher_out[None]
        teacher = stack_views("teacher_out", teacher_out, self.center.shape[-1])
        self.center = ema_with_batch(self.center, teacher, (0, 1), self.center_momentum, self.group)

    def extra_repr(self) -> str:
        return f"{self.center.shape[-1]}, teacher_temp={self.teacher_temp}, student_temp={self.student_temp}"

    def _options(self, teacher_temp: float | Tensor | None, epoch: int | None) -> dict[str, Any]:
        if teacher_temp is None:
            teacher_temp = self.teacher_temp
            if epoch is not None and epoch < self.warmup_teacher_temp_epochs:
                teacher_temp = self.teacher_temp_schedule[epoch]
        return {
            "student_temperature": self.student_temp,
            "teacher_temperature": teacher_temp,
            "group": group_or_world(self.group),
        }

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        saved = state_dict.get(prefix + "center")
        if isinstance(saved, Tensor) and saved.ndim == 2:  # DINO's and DINOv2's own centres are (1, K)
            state_dict[prefix + "center"] = saved[None]
        super()._load_from_state_dict(state_dict, prefix, *rest)
