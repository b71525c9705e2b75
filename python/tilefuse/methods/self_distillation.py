"""What DINO and DINOv2 have in common: multi-crop, the head, the teacher's schedules, collapse detection."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.encoders.creation import check_size, is_vit_model
from tilefuse.encoders.drop_path import set_uniform_drop_path, skip_dropped_samples
from tilefuse.methods.base import Batch, Method
from tilefuse.methods.common import (
    augment_batch,
    ema_copy,
    input_dtype,
    jittered_crop,
    sizes_of,
    with_sync_batch_norm,
    without_gradients,
)
from tilefuse.methods.settings import Settings
from tilefuse.ops.prototypes import prototype_logits
from tilefuse.views import View, cat_views

_MAX_METRIC_ROWS = 512  # limits the size of the logits that `metrics` computes
_COLLAPSE_GRACE = 0.1  # for this first fraction of a run, near-uniform teacher outputs are normal
_MIN_INFORMATION = 0.05  # nats


@dataclass(frozen=True, kw_only=True)
class SelfDistillationSettings(Settings):
    """Hyperparameters that DINO and DINOv2 have in common, in addition to those of `Settings`.

    Attributes:
        drop_path: The stochastic depth rate of a ViT student's last block. It rises linearly with depth.
        drop_path_uniform: Whether every block has that rate instead, as in the recipe of DINOv2's authors.
        crop_scale: The range of a global crop's area, as a fraction of the image's.
        local_crops: The number of local crops per image.
        local_size: The side of the local crops, in pixels. Unless it is given, it follows `image_size`.
        local_scale: The range of a local crop's area, as a fraction of the image's.
        color: Multiplies the paper's colour jitter strengths. From 0 to 2.
        blur: Multiplies the paper's probabilities of blur and solarisation. From 0 to 1.
        prototypes: The number of prototypes, which is the head's output dimension.
        hidden_width: The hidden dimension of the head's MLP.
        projection_width: The head's bottleneck dimension.
        head_batch_norm: Whether the head's MLP has BatchNorm.
        freeze_prototypes: The fraction of the run, from its start, in which the prototypes are not trained.
        student_temperature: The student's softmax temperature.
        teacher_temperature: The teacher's initial softmax temperature.
        final_teacher_temperature: The teacher's temperature after its linear warm-up.
        temperature_warmup: The fraction of the run that this warm-up takes.
        teacher_momentum: The teacher's initial EMA momentum.
        final_teacher_momentum: The EMA momentum at the end of its cosine schedule.
    """

    final_learning_rate: float = 1e-6
    weight_decay: float = 0.04
    max_gradient_norm: float | None = 3.0
    drop_path: float
    drop_path_uniform: bool = False
    crop_scale: tuple[float, float] = (0.32, 1.0)
    local_crops: int = 8
    local_size: int
    local_scale: tuple[float, float] = (0.05, 0.32)
    color: float = 1.0
    blur: float = 1.0
    prototypes: int
    hidden_width: int = 2048
    projection_width: int = 256
    head_batch_norm: bool = False
    freeze_prototypes: float
    student_temperature: float = 0.1
    teacher_temperature: float = 0.04
    final_teacher_temperature: float = 0.07
    temperature_warmup: float
    teacher_momentum: float
    final_teacher_momentum: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_fraction_range("crop_scale", "local_scale")
        self._check_up_to(2, "color")
        self._check_fraction("drop_path", "blur", "freeze_prototypes", "temperature_warmup")
        self._check_fraction("teacher_momentum", "final_teacher_momentum")
        self._check_positive("student_temperature", "teacher_temperature", "final_teacher_temperature")
        self._check_positive("local_size", "hidden_width", "projection_width")
        self._check_at_least(0, "local_crops")
        self._check_at_least(2, "batch_size", "prototypes")
        if self.local_crops and self.local_size > self.image_size:
            raise ValueError(
                f"local_size must be at most image_size, {self.image_size}; got {self.local_size}"
            )

    def _create_encoder(self) -> Any:
        encoder = self._encoder(self.drop_path)
        if self.drop_path and self.drop_path_uniform and is_vit_model(encoder):
            set_uniform_drop_path(encoder, self.drop_path)
        if self.local_crops:
            check_size(encoder, self.local_size, "local_size")
        return with_sync_batch_norm(encoder)


class Head(nn.Module):
    """DINO's head: an MLP with L2-normalised output, and the prototypes `weight`.

    The logits, `head(features) @ F.normalize(head.weight).T`, are left to the fused losses.
    """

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
        self.layers = with_sync_batch_norm(layers)
        self.weight = nn.Parameter(F.normalize(torch.randn(settings.prototypes, settings.projection_width)))

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(self.layers(features))


class SelfDistillation(Method):
    """Base of DINO and DINOv2. `encoder` is the student, and `average` is its exponential moving average."""

    def __init__(self, encoder: Any, settings: SelfDistillationSettings) -> None:
        super().__init__()
        self.encoder, self.average, self.settings = encoder, ema_copy(encoder), settings
        skip_dropped_samples(encoder)  # after the copy, which is exported and stays plain timm
        self.progress = 0.0
        self._last_teacher: tuple[Tensor, Tensor, Tensor] | None = None

        def view(size: int, scale: tuple[float, float], blur: float, solarize: float = 0.0) -> Any:
            jitter = 0.4, 0.4, 0.2, 0.1
            crop = jittered_crop(size, scale, jitter, settings.color, settings.blur * blur, encoder)
            return dataclasses.replace(crop, interpolation="bicubic", solarize=settings.blur * solarize)

        self.first_view = view(settings.image_size, settings.crop_scale, blur=1.0)
        self.second_view = view(settings.image_size, settings.crop_scale, blur=0.1, solarize=0.2)
        self.local_view = view(settings.local_size, settings.local_scale, blur=0.5)

    def crops(self, batch: Batch, generator: torch.Generator) -> Batch:
        """Returns the global crops (2B, C, H, W) and, if any, the local crops (local_crops·B, C, h, w)."""
        pair, dtype = (self.first_view, self.second_view), self._crop_dtype()
        if all(type(view) is View for view in pair):
            global_crops = cat_views(pair, batch[0], generator, sizes_of(batch), dtype=dtype)
        else:
            global_crops = torch.cat([augment_batch(view, batch, generator) for view in pair])
        if not self.settings.local_crops:
            return (global_crops,)
        return global_crops, augment_batch(
            self.local_view, batch, generator, self.settings.local_crops, dtype
        )

    def _crop_dtype(self) -> torch.dtype | None:
        return input_dtype(self)

    def before_step(self, progress: float) -> None:
        self.progress = progress

    @property
    def teacher_temperature(self) -> float:
        """The current temperature: a linear warm-up over the first `temperature_warmup` of the run."""
        first, last = self.settings.teacher_temperature, self.settings.final_teacher_temperature
        warmup = self.settings.temperature_warmup
        return first + (last - first) * self.progress / warmup if self.progress < warmup else last

    @property
    def teacher_momentum(self) -> float:
        """The current EMA momentum, on a cosine schedule over the whole run."""
        first, last = self.settings.teacher_momentum, self.settings.final_teacher_momentum
        return last + (first - last) * (1 + math.cos(math.pi * self.progress)) / 2

    @property
    def prototypes_frozen(self) -> bool:
        """Whether the run is in its first `freeze_prototypes`."""
        return self.progress < self.settings.freeze_prototypes

    def graph_key(self) -> Hashable | None:
        return self.teacher_temperature, self.prototypes_frozen

    def backward(
        self, replica: Callable[..., Tensor], views: Batch, scaler: "torch.amp.GradScaler | None"
    ) -> Tensor:
        if not self.prototypes_frozen:
            return super().backward(replica, views, scaler)
        weights = [x.weight for x in self.modules() if isinstance(x, Head) and x.weight.requires_grad]
        with without_gradients(weights):
            return super().backward(replica, views, scaler)

    def trained_encoder(self) -> nn.Module:
        return self.average

    def watch(self, projections: Tensor, prototypes: Tensor, center: Tensor) -> None:
        """Keeps the teacher's projections (N, D), head's weight (K, D) and centre (K,) for `metrics`.

        The replays of a CUDA graph write to the same tensors, so they stay current.
        """
        self._last_teacher = projections[:_MAX_METRIC_ROWS], prototypes, center.flatten().clone()

    def metrics(self) -> dict[str, float]:
        """Returns the teacher's temperature and momentum, and two entropies of its outputs, in nats.

        `teacher_entropy` is the mean entropy of an image's distribution over the prototypes. `batch_entropy`
        is the entropy of the mean distribution. They become equal when training collapses.
        """
        if self._last_teacher is None:
            return {}
        projections, prototypes, center = (x.float() for x in self._last_teacher)
        logits = prototype_logits(projections, prototypes)
        assignments = ((logits - center) / self.teacher_temperature).softmax(1)
        return {
            "teacher_entropy": torch.special.entr(assignments).sum(1).mean().item(),
            "batch_entropy": torch.special.entr(assignments.mean(0)).sum().item(),
            "teacher_temperature": self.teacher_temperature,
            "teacher_momentum": self.teacher_momentum,
        }

    def warning(self) -> str | None:
        return self._collapse_warning() or self._local_size_warning()

    def _local_size_warning(self) -> str | None:
        local_size, image_size = self.settings.local_size, self.settings.image_size
        if self.settings.local_crops and 4 * local_size <= image_size:  # the papers' ratio is 3/7
            return f"local crops of {local_size} pixels are tiny at image_size {image_size}: raise local_size"
        return None

    def _collapse_warning(self) -> str | None:
        metrics = self.metrics()
        # The difference is the mutual information of image and prototype. Both kinds of collapse make it 0.
        if not metrics or metrics["batch_entropy"] - metrics["teacher_entropy"] > _MIN_INFORMATION:
            return None
        if metrics["teacher_entropy"] < math.log(self.settings.prototypes) / 2:
            return "collapse: the teacher gives all images the same few prototypes; raise its temperature"
        if self.progress >= _COLLAPSE_GRACE:
            return "collapse: the teacher spreads every image over all prototypes; lower its temperature"
        return None
