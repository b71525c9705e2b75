"""SimCLR (Chen et al., 2020): each view of an image must pick the other view out of the batch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tilefuse import cached_backward, nt_xent
from tilefuse.encoders import create_encoder
from tilefuse.methods.base import Batch, Method
from tilefuse.methods.parts import augmented, input_dtype, jittered_crop, with_global_batch_norm
from tilefuse.methods.settings import Settings
from tilefuse.utils.checks import check_choice
from tilefuse.utils.distributed import or_world
from tilefuse.views import Augmentation

HEADS = ("none", "linear", "mlp")


class SimCLR(Method):
    """The encoder maps images (B, C, H, W) to features (B, width).

    With `chunk_size`, at most that many views' activations are held at once: see `tilefuse.cached_backward`.
    """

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
    ) -> None:
        super().__init__()
        check_choice("head", head, HEADS)
        self.encoder, self.augment = encoder, augment
        self.temperature, self.chunk_size = temperature, chunk_size
        self.head = nn.Sequential()
        if head == "mlp":
            self.head.extend([nn.Linear(width, width, bias=False), nn.BatchNorm1d(width), nn.ReLU()])
        if head != "none":
            self.head.append(nn.Linear(width, projection_width))

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        return (augmented(self.augment, batch, generator, copies=2, dtype=input_dtype(self)),)

    def forward(self, views: Tensor, project_only: bool = False) -> Tensor:
        """The loss of `views` (2B, C, H, W), in which rows k and B + k show the same image."""
        projections = self.head(self.encoder(views))
        return projections if project_only else self.contrast(projections)

    def contrast(self, projections: Tensor) -> Tensor:
        first, second = projections.chunk(2)
        return nt_xent(first, second, temperature=self.temperature, group=or_world(None))

    def backward(
        self, replica: Callable[..., Tensor], views: Batch, scaler: "torch.amp.GradScaler | None"
    ) -> Tensor:
        if self.chunk_size is None:
            return super().backward(replica, views, scaler)
        even = self.chunk_size // 2 * 2  # so that BatchNorm meets no last chunk of one view
        inputs = {"views": views[0], "project_only": True}
        return cached_backward(replica, [inputs], self.contrast, chunk_size=even, scaler=scaler)


@dataclass(frozen=True, kw_only=True)
class SimCLRSettings(Settings):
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

    def __post_init__(self) -> None:
        super().__post_init__()
        self._range_of_shares("crop_scale")
        self._up_to(2, "color")
        self._share("blur")
        self._one_of(HEADS, "head")
        self._positive("projection_width", "temperature")
        self._at_least(2, "batch_size", "chunk_size")

    def build(self) -> SimCLR:
        encoder = create_encoder(self.encoder, self.image_size)
        method = SimCLR(
            encoder,
            encoder.num_features,
            jittered_crop(self.image_size, self.crop_scale, (0.8, 0.8, 0.8, 0.2), self.color, self.blur),
            head=self.head,
            projection_width=self.projection_width,
            temperature=self.temperature,
            chunk_size=self.chunk_size,
        )
        return with_global_batch_norm(method)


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
    "paper": SimCLRSettings(),
}
