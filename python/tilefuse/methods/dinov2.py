"""DINOv2: the DINO, iBOT and KoLeo losses together."""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from tilefuse import (
    dino_head_loss,
    ema_update_,
    ibot_head_loss,
    ibot_loss,
    koleo,
    random_masking,
    sinkhorn_center,
)
from tilefuse.encoders.creation import is_vit, is_vit_model
from tilefuse.encoders.inference import normalization
from tilefuse.encoders.sources import load_encoder
from tilefuse.encoders.tokens import image_and_patch_features
from tilefuse.methods.base import Batch
from tilefuse.methods.common import ema_copy
from tilefuse.methods.frozen_teacher import FixedHead, FrozenTeacher
from tilefuse.methods.rectangle_masks import rectangle_masks
from tilefuse.methods.self_distillation import Head, SelfDistillation, SelfDistillationSettings
from tilefuse.ops.prototypes import prototype_logits, worth_scaling_logits
from tilefuse.pictures.grid import center_crops, eval_no_grad
from tilefuse.pictures.patches import principal_components
from tilefuse.utils.distributed import group_or_world


class _Targets(NamedTuple):
    """What one of the teacher's heads gives for N rows."""

    projections: Tensor  # (N, E)
    weight: Tensor  # (K, E)
    center: Tensor  # (K,), which gives Sinkhorn-Knopp's targets
    logits: Tensor | None  # (N, K), if they are small enough to keep


class DINOv2(SelfDistillation):
    """DINOv2: DINO's loss on images, iBOT's on masked patches, and the KoLeo regulariser.

    Oquab et al., 2024, "DINOv2: Learning Robust Visual Features without Supervision".

    A run exports the student's exponential moving average, which by default is also the teacher.

    Args:
        encoder: The student, a ViT from `create_encoder`.
        settings: The hyperparameters.
        teacher: A trained encoder to distil from, which stays frozen. Then no patch is masked, and the iBOT
            loss covers every patch of the global crops.

    Example:
        >>> import torch
        >>> from tilefuse.methods import settings_for
        >>> method = settings_for("dinov2", "tiny").build()
        >>> pixels = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
        >>> mask, crops = method.views((pixels,), torch.Generator())
        >>> mask.shape, crops.shape, method(mask, crops).shape
        (torch.Size([8, 4, 4]), torch.Size([8, 3, 32, 32]), torch.Size([]))
    """

    settings: "DINOv2Settings"
    _last_mask: Tensor | None = None

    def __init__(self, encoder: Any, settings: "DINOv2Settings", teacher: Any = None) -> None:
        super().__init__(encoder, settings)
        width, self.grid = encoder.num_features, encoder.patch_embed.grid_size
        ibot = replace(settings, projection_width=settings.ibot_projection_width or settings.projection_width)
        self.heads = nn.ModuleList([Head(width, settings), Head(width, ibot)])
        if teacher is None:
            self.frozen_teacher, self.teacher_heads = None, ema_copy(self.heads)
            self.mask_token = nn.Parameter(torch.zeros(width))
        else:
            self.frozen_teacher = FrozenTeacher(teacher, settings.image_size, **normalization(encoder))
            with torch.no_grad():
                blank = next(teacher.parameters()).new_zeros(1, 3, settings.image_size, settings.image_size)
                widths = [x.shape[1] for x in self.frozen_teacher(blank, self.grid)]
            heads = {width: FixedHead(width, settings.prototypes) for width in dict.fromkeys(widths)}
            self.teacher_heads = nn.ModuleList(heads[width] for width in widths)

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        """Returns a mask (2B, h, w) of the global crops' patches that iBOT predicts, then the crops."""
        crops = self.crops(batch, generator)
        count, device = len(crops[0]), crops[0].device
        if self.frozen_teacher is not None:
            self._last_mask = torch.ones(count, *self.grid, dtype=torch.bool, device=device)
            return self._last_mask, *crops
        sizes = torch.tensor(self._block_sizes(count), device="cpu").to(device, non_blocking=True)
        shuffle = torch.randperm(count, generator=generator, device=generator.device).to(device)
        if self.settings.mask_pattern == "rectangles":
            self._last_mask = rectangle_masks(sizes[shuffle], self.grid, generator)
        else:
            order, _ = random_masking(
                count, self.grid, 0, pattern="block", generator=generator, device=device
            )
            self._last_mask = (order.flip(1).argsort(1) < sizes[shuffle, None]).unflatten(1, self.grid)
        return self._last_mask, *crops

    def _block_sizes(self, crops: int) -> list[int]:
        """How many patches each crop has masked: none in half, and evenly over `mask_ratios` in the rest."""
        (low, high), masked = self.settings.mask_ratios, crops // 2
        ratios = [low + (high - low) * index / max(masked - 1, 1) for index in range(masked)]
        # Rounded first, so that an error in the last bit does not add a patch.
        sizes = [math.ceil(round(ratio * math.prod(self.grid), 9)) for ratio in ratios]
        return sizes + [0] * (crops - masked)

    def _masked_indices(self, mask: Tensor) -> Tensor:
        """The nonzero indices of a mask from `views`. Their count is known, so no GPU is waited for."""
        count = sum(self._block_sizes(len(mask))) if self.frozen_teacher is None else mask.numel()
        return mask.flatten().byte().argsort(descending=True, stable=True)[:count]

    def _crop_dtype(self) -> torch.dtype | None:
        """A frozen teacher resizes the crops and normalises them again, which needs float32."""
        return super()._crop_dtype() if self.frozen_teacher is None else None

    def forward(self, mask: Tensor, large: Tensor, *small: Tensor, from_views: bool = False) -> Tensor:
        """Returns the loss. `large` is the global crops (2B, C, H, W), and `small` any local crops.

        `from_views` promises that `views` made the mask, which saves a GPU synchronisation.
        """
        indices = self._masked_indices(mask) if from_views else mask.flatten().nonzero()[:, 0]

        def masked(patches: Tensor) -> Tensor:  # (2B, D, h, w) -> (N, D)
            return patches.movedim(1, -1).flatten(0, 2).index_select(0, indices)

        with torch.no_grad():
            images, patches = self._teacher_features(large)
            image_targets = self._targets(self.teacher_heads[0], images)
            patch_targets = self._targets(self.teacher_heads[1], masked(patches))
        self.watch(image_targets.projections, image_targets.weight, image_targets.center)

        images, patches = self._student_features(large, mask)
        crops = torch.cat([images, *map(self.encoder, small)])
        by_view, world = (-1, len(large) // 2), group_or_world(None)
        image_head, patch_head = (head for head in self.heads if isinstance(head, Head))
        options: dict[str, Any] = {
            "student_temperature": self.settings.student_temperature,
            "teacher_temperature": self.teacher_temperature,
            "group": world,
        }

        teacher, teacher_weight, center, _ = image_targets
        student, teacher = image_head(crops).unflatten(0, by_view), teacher.unflatten(0, by_view)
        sides = student, teacher, image_head.weight, teacher_weight
        dino, _ = dino_head_loss(*sides, center, normalize_prototypes=True, **options)
        teacher, teacher_weight, center, logits = patch_targets
        student = patch_head(masked(patches))
        if logits is None:
            sides = student, teacher, patch_head.weight, teacher_weight
            ibot, _ = ibot_head_loss(*sides, center, mask, normalize_prototypes=True, **options)
        else:  # the same loss, without computing the teacher's logits again
            ibot = ibot_loss(prototype_logits(student, patch_head.weight), logits, center, mask, **options)
        # Per view, or an image's nearest neighbour would be its other view.
        neighbours = world if self.settings.koleo_across_ranks else None
        koleo_loss = sum(koleo(view, group=neighbours) for view in images.chunk(2))
        return dino + self.settings.ibot_weight * ibot + self.settings.koleo_weight * koleo_loss

    def backward(
        self, replica: Callable[..., Tensor], views: Batch, scaler: "torch.amp.GradScaler | None"
    ) -> Tensor:
        # A caller's own mask may mark any number of patches. A CUDA graph is captured on a copy of ours.
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if type(self) is DINOv2 and (views[0] is self._last_mask or capturing):
            replica = functools.partial(replica, from_views=True)
        return super().backward(replica, views, scaler)

    def graph_key(self) -> Hashable | None:
        return super().graph_key() if type(self) is DINOv2 else None

    def after_step(self) -> None:
        ema_update_(self.average.parameters(), self.encoder.parameters(), self.teacher_momentum)
        if self.frozen_teacher is None:
            ema_update_(self.teacher_heads.parameters(), self.heads.parameters(), self.teacher_momentum)

    def pictures(self, batch: Batch, generator: torch.Generator) -> dict[str, Figure]:
        images = center_crops(batch, self.average)
        with eval_no_grad(self):
            _, patches = image_and_patch_features(self.average, images)
        return {"patch_pca": principal_components(images, patches, self.average)}

    def _teacher_features(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        if self.frozen_teacher is not None:
            return self.frozen_teacher(crops, self.grid)
        return image_and_patch_features(self.average, crops)

    def _student_features(self, crops: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        if self.frozen_teacher is not None:
            return image_and_patch_features(self.encoder, crops)

        def insert_mask_tokens(module: nn.Module, inputs: Any, tokens: Tensor) -> Tensor:
            return torch.where(mask.view(*tokens.shape[:-1], 1), self.mask_token.to(tokens.dtype), tokens)

        with self.encoder.patch_embed.register_forward_hook(insert_mask_tokens):
            return image_and_patch_features(self.encoder, crops)

    def _targets(self, head: Any, features: Tensor) -> _Targets:
        projections, world = head(features), group_or_world(None)
        logits = prototype_logits(projections, head.weight)
        center = sinkhorn_center(logits, temperature=self.teacher_temperature, group=world)
        # Ranks may have unequal numbers of rows, and must still call the same loss.
        keep = world is None and worth_scaling_logits(projections, head.weight)
        return _Targets(projections, head.weight, center, logits if keep else None)


@dataclass(frozen=True, kw_only=True)
class DINOv2Settings(SelfDistillationSettings):
    """Hyperparameters of DINOv2, in addition to those of `SelfDistillationSettings`.

    Attributes:
        mask_ratios: The range of the fraction of patches masked, in the half of the global crops that are.
        ibot_weight: The weight of the iBOT loss, relative to the DINO loss.
        koleo_weight: The weight of the KoLeo regulariser, relative to the DINO loss.
        teacher: An encoder to distil from, as for `tilefuse.encoders.load_encoder`. None uses the EMA.
        mask_pattern: "block" masks one region, and "rectangles" several, of aspects from 0.3 to 3.3.
        ibot_projection_width: The iBOT head's bottleneck dimension, or None for `projection_width`.
        koleo_across_ranks: Whether KoLeo's neighbours come from all ranks, and not from each one's batch.

    Example:
        >>> from tilefuse.methods import settings_for
        >>> settings = settings_for("dinov2", "paper", koleo_weight=0)
        >>> settings.mask_ratios, settings.koleo_weight
        ((0.1, 0.5), 0.0)
    """

    encoder: str = "vit_large_patch14_dinov2"
    batch_size: int = 3072
    epochs: int = 14  # 625,000 steps, on the paper's 142 million images
    learning_rate: float = 3.5e-4
    final_weight_decay: float | None = 0.2
    warmup: float = 0.16
    drop_path: float = 0.4
    local_size: int = 98
    prototypes: int = 131072
    freeze_prototypes: float = 0.002
    temperature_warmup: float = 0.06
    teacher_momentum: float = 0.994
    mask_ratios: tuple[float, float] = (0.1, 0.5)
    ibot_weight: float = 1.0
    koleo_weight: float = 0.1
    teacher: str | nn.Module | None = None
    mask_pattern: str = "block"
    ibot_projection_width: int | None = None
    koleo_across_ranks: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_fraction_range("mask_ratios")
        self._check_at_least(0, "ibot_weight", "koleo_weight")
        self._check_positive("ibot_projection_width")
        self._check_choice(("block", "rectangles"), "mask_pattern")

    def build(self) -> DINOv2:
        if (self.init is None and not is_vit(self.encoder)) or not is_vit_model(
            encoder := self._create_encoder()
        ):
            raise ValueError(
                f"dinov2 needs a ViT that takes any size, such as vit_32px; got {self.encoder!r}"
            )
        return DINOv2(encoder, self, None if self.teacher is None else load_encoder(self.teacher))


PRESETS = {
    "tiny": DINOv2Settings(
        encoder="vit_conv_32px",
        image_size=32,
        batch_size=64,
        epochs=25,
        learning_rate=1e-3,
        weight_decay=0.05,
        final_weight_decay=None,
        warmup=0.05,
        drop_path=0.0,
        crop_scale=(0.4, 1.0),
        local_crops=0,
        local_size=16,
        local_scale=(0.2, 0.5),
        blur=0.0,
        prototypes=256,
        hidden_width=256,
        projection_width=64,
        head_batch_norm=True,
        freeze_prototypes=0.05,
        teacher_temperature=0.025,
        final_teacher_temperature=0.025,
        teacher_momentum=0.9,
        final_teacher_momentum=0.99,
        ibot_weight=0.5,
    ),
    "base": DINOv2Settings(
        encoder="vit_small_patch14_dinov2",
        batch_size=64,
        epochs=100,
        learning_rate=3e-4,
        warmup=0.1,
        drop_path=0.1,
        local_crops=6,
        prototypes=16384,
        freeze_prototypes=0.01,
    ),
    "paper": DINOv2Settings(
        drop_path_uniform=True,
        patch_embed_lr_scale=0.2,
        weight_decay_on="embeddings",
        projection_width=384,
        ibot_projection_width=256,
        mask_pattern="rectangles",
        koleo_across_ranks=False,
    ),
}
