"""DINO: self-distillation from an EMA teacher, with multi-crop."""

from dataclasses import dataclass
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from tilefuse import dino_head_loss, ema_update_
from tilefuse.encoders.creation import output_width
from tilefuse.encoders.tokens import attention_maps
from tilefuse.methods.base import Batch
from tilefuse.methods.common import ema_copy
from tilefuse.methods.self_distillation import Head, SelfDistillation, SelfDistillationSettings
from tilefuse.nn.center import is_validation
from tilefuse.pictures.grid import center_crops, eval_no_grad
from tilefuse.pictures.patches import attention
from tilefuse.utils.distributed import all_reduce_sum, group_or_world


class DINO(SelfDistillation):
    """DINO: from every crop, the student predicts the teacher's output on the global crops.

    Caron et al., 2021, "Emerging Properties in Self-Supervised Vision Transformers".

    The teacher is an exponential moving average of the student, and is the encoder that a run exports.

    Args:
        encoder: The student, from `create_encoder`. It maps images (B, 3, H, W) to (B, num_features).
        settings: The hyperparameters.

    Example:
        >>> import torch
        >>> from tilefuse.methods import settings_for
        >>> method = settings_for("dino", "tiny", local_crops=3).build()
        >>> pixels = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
        >>> global_crops, local_crops = method.views((pixels,), torch.Generator())
        >>> global_crops.shape, local_crops.shape
        (torch.Size([8, 3, 32, 32]), torch.Size([12, 3, 16, 16]))
        >>> method(global_crops, local_crops).shape
        torch.Size([])
    """

    def __init__(self, encoder: Any, settings: "DINOSettings") -> None:
        super().__init__(encoder, settings)
        self.head = Head(output_width(encoder), settings)
        self.teacher_head = ema_copy(self.head)
        self.criterion = _Criterion(settings)

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        return self.crops(batch, generator)

    def forward(self, *crops: Tensor) -> Tensor:
        """Returns the loss of the global crops (2B, C, H, W) and any local crops (n·B, C, h, w)."""
        by_view = (-1, len(crops[0]) // 2)
        with torch.no_grad():
            teacher = self.teacher_head(self.average(crops[0]))
        student = self.head(torch.cat([self.encoder(same_size) for same_size in crops]))
        self.watch(teacher, self.teacher_head.weight, self.criterion.center)
        return self.criterion(
            student.unflatten(0, by_view),  # (2 + local_crops, B, D)
            teacher.unflatten(0, by_view),  # (2, B, D)
            self.head.weight,
            self.teacher_head.weight,
            self.teacher_temperature,
        )

    def after_step(self) -> None:
        self.criterion.update_center()
        ema_update_(self.average.parameters(), self.encoder.parameters(), self.teacher_momentum)
        ema_update_(self.teacher_head.parameters(), self.head.parameters(), self.teacher_momentum)

    def pictures(self, batch: Batch, generator: torch.Generator) -> dict[str, Figure]:
        images = center_crops(batch, self.average)
        with eval_no_grad(self):
            maps = attention_maps(self.average, images)
        return {} if maps is None else {"attention": attention(images, maps, self.average)}


class _Criterion(nn.Module):
    """`DINOLoss`, but its centre moves in place and once a step, by the mean over all micro-batches."""

    center: Tensor
    logit_sums: Tensor
    images: Tensor

    def __init__(self, settings: "DINOSettings") -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("center", torch.zeros(1, 1, settings.prototypes))
        # Both are zero between steps, so a checkpoint needs neither.
        self.register_buffer("logit_sums", torch.zeros(settings.prototypes), persistent=False)
        self.register_buffer("images", torch.zeros(()), persistent=False)

    def forward(
        self, student: Tensor, teacher: Tensor, weight: Tensor, teacher_weight: Tensor, temperature: float
    ) -> Tensor:
        group = group_or_world(None)
        loss, teacher_mean = dino_head_loss(
            student,
            teacher,
            weight,
            teacher_weight,
            self.center.flatten(),
            student_temperature=self.settings.student_temperature,
            teacher_temperature=temperature,
            normalize_prototypes=True,
            group=group,
        )
        if not is_validation(self, loss):
            images = all_reduce_sum(self.images.new_full((), teacher.shape[1]), group)
            self.logit_sums.addcmul_(teacher_mean, images)
            self.images.add_(images)
        return loss

    def update_center(self) -> None:
        weight = (1 - self.settings.center_momentum) * self.images.clamp(max=1)  # 0 if there was no call
        self.center.lerp_(self.logit_sums / self.images.clamp(min=1), weight)
        self.logit_sums.zero_()
        self.images.zero_()


@dataclass(frozen=True, kw_only=True)
class DINOSettings(SelfDistillationSettings):
    """Hyperparameters of DINO, in addition to those of `SelfDistillationSettings`.

    Attributes:
        center_momentum: The EMA momentum of the centre that is subtracted from the teacher's logits.

    Example:
        >>> from tilefuse.methods import settings_for
        >>> settings = settings_for("dino", "paper", local_crops=4)
        >>> settings.prototypes, settings.local_crops
        (65536, 4)
    """

    encoder: str = "vit_small_patch16_224"
    batch_size: int = 1024
    epochs: int = 300
    learning_rate: float = 2e-3
    final_weight_decay: float | None = 0.4
    warmup: float = 10 / 300
    drop_path: float = 0.1
    local_size: int = 96
    prototypes: int = 65536
    freeze_prototypes: float = 1 / 300
    temperature_warmup: float = 30 / 300
    teacher_momentum: float = 0.996
    center_momentum: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_fraction("center_momentum")

    def build(self) -> DINO:
        return DINO(self._create_encoder(), self)


PRESETS = {
    "tiny": DINOSettings(
        encoder="resnet_32px",
        image_size=32,
        batch_size=64,
        epochs=20,
        learning_rate=3e-3,
        weight_decay=0.05,
        final_weight_decay=None,
        warmup=0.05,
        drop_path=0.0,
        crop_scale=(0.4, 1.0),
        local_size=16,
        local_scale=(0.2, 0.5),
        color=1.5,
        blur=0.0,
        prototypes=1024,
        hidden_width=256,
        projection_width=64,
        head_batch_norm=True,
        freeze_prototypes=0.05,
        teacher_temperature=0.03,
        final_teacher_temperature=0.03,
        teacher_momentum=0.97,
        final_teacher_momentum=0.995,
        center_momentum=0.5,
    ),
    "base": DINOSettings(
        batch_size=64,
        epochs=100,
        learning_rate=3e-4,
        final_weight_decay=0.2,
        warmup=0.1,
        local_crops=6,
        prototypes=16384,
        freeze_prototypes=0.01,
        calibrate_batch_norm=True,
    ),
    "paper": DINOSettings(crop_scale=(0.4, 1.0), local_scale=(0.05, 0.4), weight_decay_on="embeddings"),
}
