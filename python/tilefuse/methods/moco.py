"""MoCo v2: contrastive learning with a momentum encoder and a queue of negatives."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse import ema_update_, info_nce
from tilefuse.data.images import log
from tilefuse.encoders.creation import is_resnet, output_width
from tilefuse.methods.base import Batch, Method
from tilefuse.methods.common import augment_batch, ema_copy, input_dtype, jittered_crop
from tilefuse.methods.settings import Settings
from tilefuse.nn import Queue
from tilefuse.utils.checks import check_choice
from tilefuse.utils.distributed import gather_rows, group_or_world
from tilefuse.views import Augmentation

HEADS = ("linear", "mlp")


class MoCo(Method):
    """MoCo v2: each query must identify its key among a queue of keys from a momentum encoder.

    Chen et al., 2020, "Improved Baselines with Momentum Contrastive Learning".

    Shared BatchNorm statistics would leak which key belongs to a query. So the global batch is encoded in
    `batch_norm_groups` groups, like the paper's 8 GPUs, and keys are grouped differently from queries
    ("shuffling BN").

    Args:
        encoder: Maps images (B, C, H, W) to features (B, width).
        width: The encoder's feature dimension.
        augment: Makes the query view and the key view of each image.
        projection_width: The projection head's output dimension.
        temperature: The temperature of the InfoNCE loss.
        queue_size: The number of past keys kept as negatives.
        key_momentum: m in the update `key = m * key + (1 - m) * query` of the key network's weights.
        batch_norm_groups: The number of groups, rounded up to a multiple of the world size.
        head: The projection head: "mlp", or "linear" as in MoCo v1.

    Example:
        >>> import torch
        >>> from tilefuse.encoders import create_encoder
        >>> from tilefuse.methods import MoCo
        >>> from tilefuse.views import View
        >>> encoder = create_encoder("resnet_32px", 32)
        >>> method = MoCo(encoder, encoder.num_features, View(32), queue_size=64, batch_norm_groups=2)
        >>> pixels = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
        >>> query_views, key_views = method.views((pixels,), torch.Generator())
        >>> method.keys(key_views).shape, method(query_views, key_views).shape
        (torch.Size([4, 128]), torch.Size([]))
    """

    _pending_keys: list[Tensor] | None = None  # with micro-batches, the keys that `after_step` will enqueue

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
        head: str = "mlp",
    ) -> None:
        super().__init__()
        self.encoder, self.augment = encoder, augment
        self.temperature, self.key_momentum = temperature, key_momentum
        check_choice("head", head, HEADS)
        hidden = [nn.Linear(width, width), nn.ReLU()] if head == "mlp" else []
        self.head = nn.Sequential(*hidden, nn.Linear(width, projection_width))
        self.key_encoder, self.key_head = ema_copy(encoder), ema_copy(self.head)
        self.queue = Queue(queue_size, projection_width, gather_distributed=True)
        has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in encoder.modules())
        self.groups = batch_norm_groups if has_batch_norm else 1

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        return augment_batch(self.augment, batch, generator, copies=2, dtype=input_dtype(self)).chunk(2)

    def forward(self, query_views: Tensor, key_views: Tensor) -> Tensor:
        """Returns the loss of two views (B, C, H, W) of the same images, and enqueues the keys."""
        queries, keys = self.queries(query_views), self.keys(key_views)
        negatives = self.queue.negatives(keys)
        loss = info_nce(queries, keys, negatives, temperature=self.temperature, group=group_or_world(None))
        if self._pending_keys is None:
            self.queue.enqueue(F.normalize(keys.float()))
        else:
            self._pending_keys.append(F.normalize(keys.float()))
        return loss

    def use_micro_batches(self, size: int, count: int) -> bool:
        """All negatives are in the queue, so accumulation is enough if keys are enqueued after the step."""
        if self._pending_keys is None and self.groups > 1:
            self.groups = max(2, math.ceil(self.groups / count))  # BatchNorm's groups keep their size
        self._pending_keys = []
        return False

    def graph_key(self) -> Hashable | None:
        return self.temperature

    def after_step(self) -> None:
        if self._pending_keys:
            self.queue.enqueue(torch.cat(self._pending_keys))
            self._pending_keys.clear()
        ema_update_(self.key_encoder.parameters(), self.encoder.parameters(), self.key_momentum)
        ema_update_(self.key_head.parameters(), self.head.parameters(), self.key_momentum)

    def queries(self, views: Tensor) -> Tensor:
        """Maps views (B, C, H, W) to the query network's projections (B, projection_width)."""
        return self.head(self._encode_in_groups(self.encoder, views))

    @torch.no_grad()
    def keys(self, views: Tensor) -> Tensor:
        """Maps views (B, C, H, W) to the key network's projections (B, projection_width), in order."""
        if self.groups == 1:
            return self.key_head(self.key_encoder(views))
        all_views, start = _all_gather(views)
        local = slice(start, start + len(views))
        # Round-robin assignment spreads each query group evenly over the key groups. It needs no random
        # numbers, since the batch is already in random order.
        group_ids = torch.arange(len(all_views), device=views.device) % (
            _world_size() * self._groups_per_rank()
        )
        shuffle = group_ids.argsort(stable=True)
        keys, _ = _all_gather(
            self.key_head(self._encode_in_groups(self.key_encoder, all_views[shuffle[local]]))
        )
        return keys[shuffle.argsort()[local]]

    def _groups_per_rank(self) -> int:
        return math.ceil(self.groups / _world_size())

    def _encode_in_groups(self, encoder: nn.Module, views: Tensor) -> Tensor:
        return torch.cat([encoder(group) for group in views.tensor_split(self._groups_per_rank())])


def _world_size() -> int:
    world = group_or_world(None)
    return 1 if world is None else world.size()


def _all_gather(rows: Tensor) -> tuple[Tensor, int]:
    """Returns the rows of all processes, and the index at which this process's rows start."""
    world = group_or_world(None)
    return (rows, 0) if world is None else gather_rows(rows, world)


@dataclass(frozen=True, kw_only=True)
class MoCoSettings(Settings):
    """Hyperparameters of MoCo v2, in addition to those of `Settings`.

    Attributes:
        crop_scale: The range of a crop's area, as a fraction of the image's.
        color: Multiplies the paper's colour jitter strengths. From 0 to 2.
        blur: The probability of a Gaussian blur.
        projection_width: The projection head's output dimension.
        temperature: The temperature of the InfoNCE loss.
        queue_size: The number of past keys kept as negatives. Keep it well below the number of images.
        key_momentum: The EMA momentum of the key network.
        batch_norm_groups: Groups for shuffling BN, rounded up to a multiple of the world size.
        head: The projection head: "mlp", or "linear" as in v1.
        augmentation: "v2", or "v1": no blur, and colour jitter in every view, with a stronger hue.
        zero_init_last: Whether the last gain of a ResNet's block starts at 0, as in timm, and not at 1.

    Example:
        >>> from tilefuse.methods import settings_for
        >>> settings = settings_for("moco", "paper", queue_size=4096)
        >>> settings.key_momentum, settings.queue_size
        (0.999, 4096)
    """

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
    head: str = "mlp"
    augmentation: str = "v2"
    zero_init_last: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_fraction_range("crop_scale")
        self._check_up_to(2, "color")
        self._check_fraction("blur", "key_momentum")
        self._check_positive("projection_width", "temperature", "queue_size")
        self._check_at_least(2, "batch_norm_groups")
        self._check_choice(HEADS, "head")
        self._check_choice(("v1", "v2"), "augmentation")

    def _warn_about_data(self, count: int) -> None:
        if self.queue_size >= count:
            log.warning(
                "each image will be among its own negatives: set queue_size, now %d, well below %d",
                self.queue_size,
                count,
            )

    def build(self) -> MoCo:
        unit_gains = not self.zero_init_last and self.init is None and is_resnet(self.encoder)
        encoder = self._encoder(zero_init_last=False) if unit_gains else self._encoder()
        view = jittered_crop(
            self.image_size, self.crop_scale, (0.4, 0.4, 0.4, 0.1), self.color, self.blur, encoder
        )
        if self.augmentation == "v1":
            view = replace(view, jitter=1.0, hue=min(0.4 * self.color, 0.5), blur=0.0)
        method = MoCo(
            encoder,
            output_width(encoder),
            view,
            head=self.head,
            projection_width=self.projection_width,
            temperature=self.temperature,
            queue_size=self.queue_size,
            key_momentum=self.key_momentum,
            batch_norm_groups=self.batch_norm_groups,
        )
        groups = _world_size() * method._groups_per_rank()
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
    "base": MoCoSettings(
        batch_size=128,
        epochs=100,
        optimizer="adamw",
        learning_rate=1e-3,
        weight_decay=0.05,
        warmup=0.05,
        batch_norm_groups=4,
        calibrate_batch_norm=True,
    ),
    "paper": MoCoSettings(weight_decay_on="all", zero_init_last=False),
}
