"""MoCo v2 (Chen et al., 2020): a query must pick its key out of a queue that a slow encoder fills."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse import ema_update_, info_nce
from tilefuse.data import Images
from tilefuse.data.images import log
from tilefuse.encoders import create_encoder
from tilefuse.methods.base import Batch, Method
from tilefuse.methods.parts import augmented, follower, input_dtype, jittered_crop
from tilefuse.methods.settings import Settings
from tilefuse.nn import Queue
from tilefuse.utils.distributed import gather_rows, or_world
from tilefuse.views import Augmentation


class MoCo(Method):
    """The encoder maps images (B, C, H, W) to features (B, width).

    If a query and its key shared BatchNorm's statistics, those would give the key away. So all ranks' images
    pass in `batch_norm_groups` groups, as on the paper's 8 GPUs, and the keys are dealt into other groups.
    """

    def __init__(
        self,
        encoder: nn.Module,
        width: int,
        augment: Augmentation,
        *,
        projection_width: int = 128,
        temperature: float = 0.2,
        queue_size: int = 65536,
        key_momentum: float = 0.999,
        batch_norm_groups: int = 8,
    ) -> None:
        super().__init__()
        self.encoder, self.augment = encoder, augment
        self.temperature, self.key_momentum = temperature, key_momentum
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, projection_width))
        self.key_encoder, self.key_head = follower(encoder), follower(self.head)
        self.queue = Queue(queue_size, projection_width, gather_distributed=True)
        has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in encoder.modules())
        self.groups = batch_norm_groups if has_batch_norm else 1

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        return augmented(self.augment, batch, generator, copies=2, dtype=input_dtype(self)).chunk(2)

    def forward(self, query_views: Tensor, key_views: Tensor) -> Tensor:
        queries, keys = self.queries(query_views), self.keys(key_views)
        negatives = self.queue.negatives(keys)
        loss = info_nce(queries, keys, negatives, temperature=self.temperature, group=or_world(None))
        self.queue.enqueue(F.normalize(keys.float()))
        return loss

    def after_step(self) -> None:
        ema_update_(self.key_encoder.parameters(), self.encoder.parameters(), self.key_momentum)
        ema_update_(self.key_head.parameters(), self.head.parameters(), self.key_momentum)

    def queries(self, views: Tensor) -> Tensor:
        return self.head(self._in_groups(self.encoder, views))

    @torch.no_grad()
    def keys(self, views: Tensor) -> Tensor:
        if self.groups == 1:
            return self.key_head(self.key_encoder(views))
        everyone, start = _gathered(views)
        own = slice(start, start + len(views))
        # The batch is in random order, so dealing it like cards shuffles it, and parts every group evenly.
        hands = torch.arange(len(everyone), device=views.device) % (_ranks() * self._groups_a_rank())
        dealt = hands.argsort(stable=True)
        keys, _ = _gathered(self.key_head(self._in_groups(self.key_encoder, everyone[dealt[own]])))
        return keys[dealt.argsort()[own]]

    def _groups_a_rank(self) -> int:
        return math.ceil(self.groups / _ranks())

    def _in_groups(self, encoder: nn.Module, views: Tensor) -> Tensor:
        return torch.cat([encoder(group) for group in views.tensor_split(self._groups_a_rank())])


def _ranks() -> int:
    world = or_world(None)
    return 1 if world is None else world.size()


def _gathered(rows: Tensor) -> tuple[Tensor, int]:
    world = or_world(None)
    return (rows, 0) if world is None else gather_rows(rows, world)


@dataclass(frozen=True, kw_only=True)
class MoCoSettings(Settings):
    encoder: str = "resnet50"
    batch_size: int = 256
    epochs: int = 800
    optimizer: str = "sgd"
    learning_rate: float = 0.03
    weight_decay: float = 1e-4
    warmup: float = 0.0
    crop_scale: tuple[float, float] = (0.2, 1.0)
    color: float = 1.0
    blur: float = 0.5
    projection_width: int = 128
    temperature: float = 0.2
    queue_size: int = 65536
    key_momentum: float = 0.999
    batch_norm_groups: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        self._range_of_shares("crop_scale")
        self._up_to(2, "color")
        self._share("blur", "key_momentum")
        self._positive("projection_width", "temperature", "queue_size")
        self._at_least(2, "batch_norm_groups")

    def open(self, data: Any) -> Images:
        images = super().open(data)
        if self.queue_size >= len(images):
            log.warning(
                "each image will be among its own negatives: set queue_size, now %d, well below %d",
                self.queue_size,
                len(images),
            )
        return images

    def build(self) -> MoCo:
        encoder = create_encoder(self.encoder, self.image_size)
        method = MoCo(
            encoder,
            encoder.num_features,
            jittered_crop(self.image_size, self.crop_scale, (0.4, 0.4, 0.4, 0.1), self.color, self.blur),
            projection_width=self.projection_width,
            temperature=self.temperature,
            queue_size=self.queue_size,
            key_momentum=self.key_momentum,
            batch_norm_groups=self.batch_norm_groups,
        )
        groups = _ranks() * method._groups_a_rank()
        if method.groups > 1 and self.batch_size < 2 * groups:
            raise ValueError(
                f"batch_size must be at least {2 * groups}, two for each of {groups} batch_norm_groups;"
                f" got {self.batch_size}"
            )
        return method


PRESETS = {
    "tiny": MoCoSettings(
        encoder="resnet_32px",
        image_size=32,
        batch_size=128,
        epochs=50,
        optimizer="adamw",
        learning_rate=4e-3,
        weight_decay=0.05,
        warmup=0.05,
        crop_scale=(0.3, 1.0),
        blur=0.0,
        queue_size=1024,
        key_momentum=0.97,
        batch_norm_groups=2,
    ),
    "paper": MoCoSettings(),
}
