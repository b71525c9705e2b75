"""DINO (Caron et al., 2021): from any crop, predict what a slow copy of the network makes of a large one."""

from dataclasses import dataclass
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from tilefuse import ema_update_
from tilefuse.encoders.tokens import attention_maps
from tilefuse.methods.base import Batch
from tilefuse.methods.parts import follower
from tilefuse.methods.self_distillation import Head, SelfDistillation, SelfDistillationSettings
from tilefuse.nn import DINOLoss
from tilefuse.pictures.patches import attention
from tilefuse.pictures.sheet import plain_views, shown


class DINO(SelfDistillation):
    """The encoder is any of `create_encoder`'s. Its moving average is the teacher, which a run exports."""

    def __init__(self, encoder: Any, settings: "DINOSettings") -> None:
        super().__init__(encoder, settings)
        self.head = Head(encoder.num_features, settings)
        self.teacher_head = follower(self.head)
        self.criterion = DINOLoss(
            settings.prototypes,
            student_temp=settings.student_temperature,
            center_momentum=settings.center_momentum,
        )

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        return self.crops(batch, generator)

    def forward(self, *crops: Tensor) -> Tensor:
        by_view = (-1, len(crops[0]) // 2)
        with torch.no_grad():
            teacher, prototypes = self.teacher_head(self.average(crops[0])), self.teacher_head.prototypes()
        student = self.head(torch.cat([self.encoder(same_size) for same_size in crops]))
        self.watch(teacher, prototypes, self.criterion.center)
        return self.criterion.from_features(
            teacher.unflatten(0, by_view),  # (2, B, D)
            student.unflatten(0, by_view),  # (2 + local_crops, B, D)
            prototypes,
            self.head.prototypes(),
            self.teacher_temperature,
        )

    def after_step(self) -> None:
        ema_update_(self.average.parameters(), self.encoder.parameters(), self.teacher_momentum)
        ema_update_(self.teacher_head.parameters(), self.head.parameters(), self.teacher_momentum)

    def pictures(self, batch: Batch, generator: torch.Generator) -> dict[str, Figure]:
        images = plain_views(batch, self.average)
        with shown(self):
            maps = attention_maps(self.average, images)
        return {} if maps is None else {"attention": attention(images, maps)}


@dataclass(frozen=True, kw_only=True)
class DINOSettings(SelfDistillationSettings):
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
        self._share("center_momentum")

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
    "paper": DINOSettings(),
}
