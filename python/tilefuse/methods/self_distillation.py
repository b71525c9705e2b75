"""What DINO and DINOv2 share: the crops, the head, the teacher's schedules and the watch for collapse."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.encoders.creation import check_size, create_encoder, is_vit
from tilefuse.methods.base import Batch, Method
from tilefuse.methods.parts import (
    augmented,
    follower,
    input_dtype,
    jittered_crop,
    sizes_of,
    with_global_batch_norm,
)
from tilefuse.methods.settings import Settings
from tilefuse.views import View, cat_views

_WATCHED_ROWS = 512  # bounds the logits that the entropies are taken from
_GRACE = 0.1  # the share of a run in which the teacher may still tell no images apart
_LEAST_INFORMATION = 0.05  # nats


@dataclass(frozen=True, kw_only=True)
class SelfDistillationSettings(Settings):
    final_learning_rate: float = 1e-6
    weight_decay: float = 0.04
    max_gradient_norm: float | None = 3.0
    drop_path: float
    crop_scale: tuple[float, float] = (0.32, 1.0)
    local_crops: int = 8
    local_size: int
    local_scale: tuple[float, float] = (0.05, 0.32)
    color: float = 1.0
    blur: float = 1.0  # multiplies the paper's chances of blurring and solarising
    prototypes: int
    hidden_width: int = 2048
    projection_width: int = 256
    head_batch_norm: bool = False
    freeze_prototypes: float  # for this share of the run
    student_temperature: float = 0.1
    teacher_temperature: float = 0.04
    final_teacher_temperature: float = 0.07
    temperature_warmup: float  # a share of the run
    teacher_momentum: float
    final_teacher_momentum: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._range_of_shares("crop_scale", "local_scale")
        self._up_to(2, "color")
        self._share("drop_path", "blur", "freeze_prototypes", "temperature_warmup")
        self._share("teacher_momentum", "final_teacher_momentum")
        self._positive("student_temperature", "teacher_temperature", "final_teacher_temperature")
        self._positive("local_size", "hidden_width", "projection_width")
        self._at_least(0, "local_crops")
        self._at_least(2, "batch_size", "prototypes")
        if self.local_crops and self.local_size > self.image_size:
            raise ValueError(
                f"local_size must be at most image_size, {self.image_size}; got {self.local_size}"
            )

    def _create_encoder(self) -> Any:
        options = {"drop_path_rate": self.drop_path} if is_vit(self.encoder) else {}
        encoder = create_encoder(self.encoder, self.image_size, **options)
        if self.local_crops:
            check_size(encoder, self.local_size, "local_size")
        return with_global_batch_norm(encoder)


class Head(nn.Module):
    """An MLP to unit vectors. Their cosines with the `prototypes` are the logits, which the losses form."""

    def __init__(self, width: int, settings: SelfDistillationSettings) -> None:
        super().__init__()
        hidden, layers = settings.hidden_width, nn.Sequential()
        for inputs in (width, hidden):
            norm = nn.BatchNorm1d(hidden) if settings.head_batch_norm else nn.Identity()
            layers.extend([nn.Linear(inputs, hidden), norm, nn.GELU()])
        layers.append(nn.Linear(hidden, settings.projection_width))
        for layer in layers:
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)
        self.layers = with_global_batch_norm(layers)
        self.weight = nn.Parameter(F.normalize(torch.randn(settings.prototypes, settings.projection_width)))

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(self.layers(features))

    def prototypes(self) -> Tensor:
        return F.normalize(self.weight)


class SelfDistillation(Method):
    """A student learns to assign crops to prototypes as its teacher does. `average` follows it."""

    def __init__(self, encoder: Any, settings: SelfDistillationSettings) -> None:
        super().__init__()
        self.encoder, self.average, self.settings = encoder, follower(encoder), settings
        self.progress = 0.0
        self._last_teacher: tuple[Tensor, Tensor, Tensor] | None = None

        def view(size: int, scale: tuple[float, float], blur: float, solarize: float = 0.0) -> Any:
            crop = jittered_crop(size, scale, (0.4, 0.4, 0.2, 0.1), settings.color, settings.blur * blur)
            return dataclasses.replace(crop, interpolation="bicubic", solarize=settings.blur * solarize)

        self.first_view = view(settings.image_size, settings.crop_scale, blur=1.0)
        self.second_view = view(settings.image_size, settings.crop_scale, blur=0.1, solarize=0.2)
        self.local_view = view(settings.local_size, settings.local_scale, blur=0.5)

    def crops(self, batch: Batch, generator: torch.Generator) -> Batch:
        """The global crops (2B, C, H, W) and, if there are any, the local ones (local_crops·B, C, h, w)."""
        pair, dtype = (self.first_view, self.second_view), self._crop_dtype()
        if all(type(view) is View for view in pair):
            large = cat_views(pair, batch[0], generator, sizes_of(batch), dtype=dtype)
        else:
            large = torch.cat([augmented(view, batch, generator) for view in pair])
        if not self.settings.local_crops:
            return (large,)
        return large, augmented(self.local_view, batch, generator, self.settings.local_crops, dtype)

    def _crop_dtype(self) -> torch.dtype | None:
        return input_dtype(self)

    def before_step(self, progress: float) -> None:
        self.progress = progress

    @property
    def teacher_temperature(self) -> float:
        first, last = self.settings.teacher_temperature, self.settings.final_teacher_temperature
        warmup = self.settings.temperature_warmup
        return first + (last - first) * self.progress / warmup if self.progress < warmup else last

    @property
    def teacher_momentum(self) -> float:
        first, last = self.settings.teacher_momentum, self.settings.final_teacher_momentum
        return last + (first - last) * (1 + math.cos(math.pi * self.progress)) / 2

    def backward(
        self, replica: Callable[..., Tensor], views: Batch, scaler: "torch.amp.GradScaler | None"
    ) -> Tensor:
        loss = super().backward(replica, views, scaler)
        if self.progress < self.settings.freeze_prototypes:  # only now, since DDP awaits every gradient
            for head in self.modules():
                if isinstance(head, Head):
                    head.weight.grad = None
        return loss

    def trained_encoder(self) -> nn.Module:
        return self.average

    def watch(self, projections: Tensor, prototypes: Tensor, center: Tensor) -> None:
        """Keeps the makings of the teacher's assignments, for `metrics`."""
        self._last_teacher = projections[:_WATCHED_ROWS], prototypes, center.flatten()

    def metrics(self) -> dict[str, float]:
        """In nats: the mean entropy of the teacher's assignments, and the entropy of their mean."""
        if self._last_teacher is None:
            return {}
        projections, prototypes, center = (x.float() for x in self._last_teacher)
        assignments = ((projections @ prototypes.T - center) / self.teacher_temperature).softmax(1)
        return {
            "teacher_entropy": torch.special.entr(assignments).sum(1).mean().item(),
            "batch_entropy": torch.special.entr(assignments.mean(0)).sum().item(),
            "teacher_temperature": self.teacher_temperature,
            "teacher_momentum": self.teacher_momentum,
        }

    def warning(self) -> str | None:
        return self._collapse() or self._blurred_crops()

    def _blurred_crops(self) -> str | None:
        local, whole = self.settings.local_size, self.settings.image_size
        if self.settings.local_crops and 4 * local <= whole:  # the papers' are 3/7 as wide
            return f"local crops of {local} pixels are a blur beside global ones of {whole}: raise local_size"
        return None

    def _collapse(self) -> str | None:
        figures = self.metrics()
        # The entropies' difference is what an assignment says about its image. Either collapse makes it 0.
        if not figures or figures["batch_entropy"] - figures["teacher_entropy"] > _LEAST_INFORMATION:
            return None
        if figures["teacher_entropy"] < math.log(self.settings.prototypes) / 2:
            return "collapse: the teacher gives all images the same few prototypes; raise its temperature"
        if self.progress >= _GRACE:
            return "collapse: the teacher spreads every image over all prototypes; lower its temperature"
        return None
