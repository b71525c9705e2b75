"""SimCLR: contrastive learning with in-batch negatives."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tilefuse import cached_backward, nt_xent
from tilefuse.encoders.creation import output_width
from tilefuse.methods.base import Batch, Method
from tilefuse.methods.common import augment_batch, input_dtype, jittered_crop, with_sync_batch_norm
from tilefuse.methods.settings import Settings
from tilefuse.utils.checks import check_choice
from tilefuse.utils.distributed import group_or_world
from tilefuse.views import Augmentation, Cutout, Sobel, compose

HEADS = ("none", "linear", "mlp")


class SimCLR(Method):
    """SimCLR: each view must identify the other view of its image among all views in the batch.

    Chen et al., 2020, "A Simple Framework for Contrastive Learning of Visual Representations".

    Args:
        encoder: Maps images (B, C, H, W) to features (B, width).
        width: The encoder's feature dimension.
        augment: Makes the two views of each image.
        head: The projection head: "mlp", "linear" or "none".
        projection_width: The head's output dimension.
        temperature: The temperature of the NT-Xent loss.
        chunk_size: If set, activations are kept for at most this many views at a time, by gradient caching.
            See `tilefuse.cached_backward`.
        head_batch_norm: The head's last layer has no bias, and is followed by BatchNorm with no shift.
        sum_directions: The loss is the sum of its two directions, and so twice their mean.

    Example:
        >>> import torch
        >>> from tilefuse.encoders import create_encoder
        >>> from tilefuse.methods import SimCLR
        >>> from tilefuse.views import View
        >>> encoder = create_encoder("resnet_32px", 32)
        >>> method = SimCLR(encoder, encoder.num_features, View(32, jitter=0.8))
        >>> pixels = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
        >>> (views,) = method.views((pixels,), torch.Generator())
        >>> views.shape, method(views).shape
        (torch.Size([8, 3, 32, 32]), torch.Size([]))
    """

    sum_directions = False  # for a method that was pickled without it

    def __init__(
        self,
        encoder: nn.Module,
        width: int,
        augment: Augmentation,
        *,
        head: str = "mlp",
        projection_width: int = 128,
        temperature: float = 0.5,
        chunk_size: int | None = None,
        head_batch_norm: bool = False,
        sum_directions: bool = False,
    ) -> None:
        super().__init__()
        check_choice("head", head, HEADS)
        self.encoder, self.augment = encoder, augment
        self.temperature, self.chunk_size = temperature, chunk_size
        self.head, self.sum_directions = nn.Sequential(), sum_directions
        if head == "mlp":
            self.head.extend([nn.Linear(width, width, bias=False), nn.BatchNorm1d(width), nn.ReLU()])
        if head != "none":
            self.head.append(nn.Linear(width, projection_width, bias=not head_batch_norm))
        if head != "none" and head_batch_norm:
            self.head.append(norm := nn.BatchNorm1d(projection_width))
            norm.bias.requires_grad_(False)

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        return (augment_batch(self.augment, batch, generator, copies=2, dtype=input_dtype(self)),)

    def forward(self, views: Tensor, project_only: bool = False) -> Tensor:
        """Returns the loss of `views` (2B, C, H, W), in which rows k and B + k show the same image.

        With `project_only`, returns the projections (2B, D) instead.
        """
        projections = self.head(self.encoder(views))
        return projections if project_only else self.contrast(projections)

    def contrast(self, projections: Tensor) -> Tensor:
        """The NT-Xent loss of projections (2B, D), with negatives from all processes."""
        first, second = projections.chunk(2)
        loss = nt_xent(first, second, temperature=self.temperature, group=group_or_world(None))
        return 2 * loss if self.sum_directions else loss

    def use_micro_batches(self, size: int, count: int) -> bool:
        self.chunk_size = 2 * size  # two views of each image
        return True

    def graph_key(self) -> Hashable | None:
        return self.temperature if self.chunk_size is None else None

    def backward(
        self, replica: Callable[..., Tensor], views: Batch, scaler: "torch.amp.GradScaler | None"
    ) -> Tensor:
        if self.chunk_size is None:
            return super().backward(replica, views, scaler)
        even = self.chunk_size // 2 * 2  # BatchNorm fails on a last chunk of size 1
        inputs = {"views": views[0], "project_only": True}
        return cached_backward(replica, [inputs], self.contrast, chunk_size=even, scaler=scaler)


@dataclass(frozen=True, kw_only=True)
class SimCLRSettings(Settings):
    """Hyperparameters of SimCLR, in addition to those of `Settings`.

    Attributes:
        crop_scale: The range of a crop's area, as a fraction of the image's.
        color: Multiplies the paper's colour jitter strengths. From 0 to 2.
        blur: The probability of a Gaussian blur.
        head: The projection head: "mlp", "linear" or "none".
        projection_width: The head's output dimension.
        temperature: The temperature of the NT-Xent loss.
        chunk_size: Views per chunk for gradient caching, or None. BatchNorm sees one chunk at a time.
        cutout: The probability that a square of half the view's side is painted grey.
        sobel: The probability that a view is replaced by its edges.
        interpolation: How crops are resized: "bilinear" or "bicubic".
        head_batch_norm: Whether the head's last layer has no bias, and is followed by BatchNorm.
        sum_directions: Whether the loss is the sum of its two directions, and not their mean.

    Example:
        >>> from tilefuse.methods import settings_for
        >>> settings = settings_for("simclr", "paper", chunk_size=256)
        >>> settings.batch_size, settings.optimizer, settings.chunk_size
        (4096, 'lars', 256)
    """

    encoder: str = "resnet50"
    batch_size: int = 4096
    epochs: int = 1000
    optimizer: str = "lars"
    learning_rate: float = 4.8
    weight_decay: float = 1e-6
    warmup: float = 0.01
    crop_scale: tuple[float, float] = (0.08, 1.0)
    color: float = 1.0
    blur: float = 0.5
    head: str = "mlp"
    projection_width: int = 128
    temperature: float = 0.1
    chunk_size: int | None = None
    cutout: float = 0.0
    sobel: float = 0.0
    interpolation: str = "bilinear"
    head_batch_norm: bool = False
    sum_directions: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_fraction_range("crop_scale")
        self._check_up_to(2, "color")
        self._check_fraction("blur", "cutout", "sobel")
        self._check_choice(("bilinear", "bicubic"), "interpolation")
        self._check_choice(HEADS, "head")
        self._check_positive("projection_width", "temperature")
        self._check_at_least(2, "batch_size", "chunk_size")

    def build(self) -> SimCLR:
        encoder = self._encoder()
        view = jittered_crop(
            self.image_size, self.crop_scale, (0.8, 0.8, 0.8, 0.2), self.color, self.blur, encoder
        )
        view = replace(view, interpolation=self.interpolation)
        extras: list[Any] = [x for x in (Sobel(self.sobel), Cutout(self.cutout)) if x.probability]
        method = SimCLR(
            encoder,
            output_width(encoder),
            compose(view, *extras) if extras else view,
            head=self.head,
            projection_width=self.projection_width,
            temperature=self.temperature,
            chunk_size=self.chunk_size,
            head_batch_norm=self.head_batch_norm,
            sum_directions=self.sum_directions,
        )
        return with_sync_batch_norm(method)


PRESETS = {
    "tiny": SimCLRSettings(
        encoder="resnet_32px",
        image_size=32,
        batch_size=128,
        epochs=60,
        optimizer="adamw",
        learning_rate=4e-3,
        weight_decay=0.05,
        warmup=0.05,
        crop_scale=(0.3, 1.0),
        color=0.5,
        blur=0.0,
        temperature=0.3,
    ),
    "base": SimCLRSettings(
        batch_size=128,
        epochs=100,
        optimizer="adamw",
        learning_rate=1e-3,
        weight_decay=0.05,
        warmup=0.05,
        temperature=0.2,
        calibrate_batch_norm=True,
    ),
    "paper": SimCLRSettings(interpolation="bicubic", head_batch_norm=True, sum_directions=True),
}
