"""DINO's loss, with its centre."""

from typing import Any

import torch
from torch import Tensor, nn

from tilefuse.nn.center import MODES, is_validation, toward_batch, toward_mean
from tilefuse.nn.stacking import Views, stack_views
from tilefuse.ops.dino_head_loss import dino_head_loss
from tilefuse.ops.dino_loss import dino_loss
from tilefuse.utils.checks import check_choice, check_integer
from tilefuse.utils.distributed import or_world


class DINOLoss(nn.Module):
    """lightly's DINOLoss, on `tilefuse.dino_loss`. `from_features` fuses the prototype layer as well.

    A call moves the centre after taking the loss, unless it is in eval mode and needs no gradient.

    Args:
        output_dim: K, the number of prototypes.
        warmup_teacher_temp, teacher_temp, warmup_teacher_temp_epochs: the teacher's temperature is
            `teacher_temp`. In calls that pass `epoch`, it rises to that in a line over the first epochs.
        student_temp: the student's temperature.
        center_momentum: the share of the centre that an update keeps.
        center_mode: "mean".
        group: the ranks that share the centre. By default all, once torch.distributed is initialised.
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
        # On the host whatever the default device, so that reading it waits for nothing.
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
        """The mean cross-entropy over the pairs of different views.

        Args:
            teacher_out, student_out: logits, as lists of views (B, K) or stacked, (G, B, K) and (V, B, K).
                A stacked tensor, or a list of one tensor's chunks, is not copied.
            teacher_temp: this call's temperature for the teacher.
            epoch: without `teacher_temp`, the place in the warm-up.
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
        """The call on `features @ weight.T` of each side, by `dino_head_loss`. The weights are (K, D).

        The backward pass reads `teacher_weight`, so update the teacher afterwards, or before this call.
        """
        teacher = stack_views("teacher_features", teacher_features, "E")
        student = stack_views("student_features", student_features, "D")
        options = self._options(teacher_temp, epoch)
        loss, mean = dino_head_loss(
            student, teacher, student_weight, teacher_weight, self.center.flatten(), **options
        )
        if not is_validation(self, loss):
            self.center = toward_mean(self.center, mean, teacher.shape[1], self.center_momentum, self.group)
        return loss

    def update_center(self, teacher_out: Views) -> None:
        """Moves the centre towards the mean of all ranks' logits (G, B, K)."""
        teacher = stack_views("teacher_out", teacher_out, self.center.shape[-1])
        self.center = toward_batch(self.center, teacher, (0, 1), self.center_momentum, self.group)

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
            "group": or_world(self.group),
        }

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        saved = state_dict.get(prefix + "center")
        if isinstance(saved, Tensor) and saved.ndim == 2:  # DINO's and DINOv2's own centres are (1, K)
            state_dict[prefix + "center"] = saved[None]
        super()._load_from_state_dict(state_dict, prefix, *rest)
