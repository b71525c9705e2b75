"""Feature distillation: any student learns any frozen teacher's features."""

import dataclasses
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.data import Images
from tilefuse.encoders.creation import output_width
from tilefuse.encoders.inference import (
    Preprocessing,
    accept_size,
    check_features,
    encode_batches,
    explain_input_errors,
    normalization,
)
from tilefuse.encoders.pretrained import nearest_multiple, patch_size
from tilefuse.encoders.sources import load_encoder
from tilefuse.methods.base import Batch, Method
from tilefuse.methods.common import augment_batch, input_dtype, jittered_crop, with_sync_batch_norm
from tilefuse.methods.frozen_teacher import FrozenTeacher, centered
from tilefuse.methods.settings import Settings
from tilefuse.views import Augmentation

_TEACHER_BATCH, _MIN_MICRO_BATCH = 64, 4


class Distillation(Method):
    """From a view, the student's linear head predicts the direction of the teacher's centred features.

    Romero et al., 2015, "FitNets: Hints for Thin Deep Nets", with a cosine loss on the last features.

    Args:
        encoder: The student. It maps images (B, 3, H, W) to features (B, width).
        width: The student's feature dimension.
        teacher: A trained encoder, as from `tilefuse.encoders.load_encoder`.
        augment: Makes the student's view.
        teacher_size: The side of the teacher's input, in pixels.
        precompute: In `Trainer.fit`, run the teacher once on each plain image. Otherwise it sees every view.
        mixup: Each view and its target are blended with another's, by a random weight of up to this.
        components: With `precompute`, the targets keep only this many principal components.

    Example:
        >>> import torch
        >>> from tilefuse.encoders import create_encoder
        >>> from tilefuse.methods import Distillation
        >>> from tilefuse.views import View
        >>> student, teacher = create_encoder("resnet_32px", 32), create_encoder("vit_32px", 32)
        >>> method = Distillation(student, student.num_features, teacher, View(32), teacher_size=32)
        >>> pixels = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
        >>> method(*method.views((pixels,), torch.Generator())).shape
        torch.Size([])
    """

    def __init__(
        self,
        encoder: nn.Module,
        width: int,
        teacher: nn.Module,
        augment: Augmentation,
        *,
        teacher_size: int,
        precompute: bool = False,
        mixup: float = 0.0,
        components: int | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.augment, self.mixup, self.components = encoder, augment, mixup, components
        frozen = FrozenTeacher(teacher, teacher_size, **normalization(encoder))
        frozen.size = teacher_size, teacher_size
        blank = next(teacher.parameters(), torch.empty(0)).new_zeros(2, 3, teacher_size, teacher_size)
        with torch.no_grad(), explain_input_errors(f"the teacher's images of {teacher_size} pixels"):
            features = teacher(blank)
        check_features(features, len(blank))
        self.head = nn.Linear(width, features.shape[1])
        self.teacher = None if precompute else frozen
        self._teachers = [frozen]  # in a list, so that it is neither kept on the device nor in a checkpoint

    def precompute(self, images: Images, device: torch.device) -> Iterator[tuple[Tensor, Tensor]] | None:
        return self._teacher_features(images, device) if self.teacher is None else None

    def prepare_targets(self, targets: Tensor) -> Tensor:
        targets.sub_(targets.sum(0) / targets.any(1).sum().clamp(min=1))
        if self.components is not None and self.components < targets.shape[1]:
            axes = torch.linalg.eigh((targets.T @ targets).double()).eigenvectors[:, -self.components :]
            return targets @ (axes @ axes.T).to(targets)
        return targets

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        """Returns the views (B, 3, H, W), and the precomputed features (B, D) if the batch has them."""
        dtype = input_dtype(self) if len(batch) > 2 else None  # the teacher resizes in float32
        inputs = augment_batch(self.augment, batch, generator, dtype=dtype), *batch[2:]
        if not self.mixup:
            return inputs
        weights = self.mixup * torch.rand(len(batch[0]), generator=generator, device=generator.device)
        return tuple(x.lerp(x.roll(1, 0), weights.to(x).view(-1, *[1] * (x.ndim - 1))) for x in inputs)

    def forward(self, views: Tensor, targets: Tensor | None = None) -> Tensor:
        """Returns the mean of 1 - cosine between the predictions and the teacher's centred features."""
        if targets is None:
            with torch.no_grad():
                targets = centered(self._teachers[0].to(views.device)(views)[0])
        return 1 - F.cosine_similarity(self.head(self.encoder(views)).float(), targets).mean()

    def use_micro_batches(self, size: int, count: int) -> bool:
        if self.teacher is not None and size < _MIN_MICRO_BATCH:
            raise ValueError(
                f"without precompute, the teacher's features are centred in each micro-batch, "
                f"so micro_batch must be at least {_MIN_MICRO_BATCH}; got {size}"
            )
        return False

    def graph_key(self) -> Hashable | None:
        return ()

    def _teacher_features(self, images: Images, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        (teacher,) = self._teachers
        # The whole central square, since the student's crops come from anywhere.
        plain = dataclasses.replace(Preprocessing.from_encoder(teacher.encoder, teacher.size[0]), crop=1.0)
        try:
            for (features,), rows in encode_batches(
                teacher.encoder.to(device), images, plain, _TEACHER_BATCH
            ):
                yield features, rows
        finally:
            teacher.cpu()


@dataclass(frozen=True, kw_only=True)
class DistillationSettings(Settings):
    """Hyperparameters of distillation, in addition to those of `Settings`.

    Attributes:
        teacher: Any source that `tilefuse.encoders.load_encoder` takes.
        teacher_size: The teacher's input in pixels, rounded to whole patches, unless its own is smaller.
        precompute: Whether the teacher runs once on each plain image. Otherwise it runs on every view.
        crop_scale: The range of a crop's area, as a fraction of the image's.
        color: Multiplies MoCo's colour jitter strengths. From 0 to 2.
        mixup: The greatest weight of the second image in a blend of two (Zhang et al., 2018). 0 for none.
        components: With `precompute`, how many principal components of the teacher's features to learn. A
            small student does better without the rest. None for all.

    Example:
        >>> from tilefuse.methods import settings_for
        >>> settings = settings_for("distill", "base", teacher="resnet50.a1_in1k", encoder="resnet18")
        >>> settings.teacher_size, settings.precompute
        (224, True)
    """

    encoder: str = "resnet50"
    batch_size: int = 128
    epochs: int = 100
    learning_rate: float = 1e-3
    weight_decay: float = 0.05
    warmup: float = 0.05
    calibrate_batch_norm: bool = True
    teacher: str | nn.Module = "facebook/dinov2-small"
    teacher_size: int = 224
    precompute: bool = True
    crop_scale: tuple[float, float] = (0.35, 1.0)
    color: float = 0.5
    mixup: float = 0.3
    components: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_fraction_range("crop_scale")
        self._check_up_to(2, "color")
        self._check_fraction("mixup")
        self._check_positive("teacher_size", *["components"] * (self.components is not None))
        self._check_at_least(2, "batch_size")

    def build(self) -> Distillation:
        encoder = with_sync_batch_norm(self._encoder())
        with torch.device("cpu"):
            teacher = load_encoder(self.teacher).to("cpu", torch.float32)
        view = jittered_crop(self.image_size, self.crop_scale, (0.4, 0.4, 0.4, 0.1), self.color, 0.0, encoder)
        return Distillation(
            encoder,
            output_width(encoder),
            teacher,
            dataclasses.replace(view, grey=0.0),  # the teacher's features depend on colour
            teacher_size=self._fit_teacher(teacher),
            precompute=self.precompute,
            mixup=self.mixup,
            components=self.components,
        )

    def _fit_teacher(self, teacher: Any) -> int:
        """Returns the side of the teacher's input, and makes it take that."""
        config = getattr(teacher, "pretrained_cfg", {})
        if "input_size" not in config:
            return self.teacher_size
        own, patch = config["input_size"][-1], patch_size(teacher)
        if config.get("fixed_input_size") and not hasattr(teacher, "set_input_size"):
            return own
        size = min(own, nearest_multiple(self.teacher_size, patch))
        accept_size(teacher, size)
        return size


PRESETS = {
    "tiny": DistillationSettings(
        encoder="resnet_32px",
        image_size=32,
        batch_size=64,
        epochs=60,
        learning_rate=4e-3,
        weight_decay=0.2,
        teacher_size=112,
        components=48,
        crop_scale=(0.6, 1.0),
    ),
    "base": DistillationSettings(),
}
