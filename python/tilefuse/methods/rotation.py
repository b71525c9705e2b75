"""RotNet: classifying an image's rotation."""

from dataclasses import dataclass
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from tilefuse.data import Images
from tilefuse.encoders.creation import output_width
from tilefuse.methods.base import Batch
from tilefuse.methods.common import augment_batch, input_dtype, with_sync_batch_norm
from tilefuse.methods.pretext import PretextClassifier, encode_tiles, hidden_layer
from tilefuse.methods.settings import Settings
from tilefuse.pictures.classification import marked_grid
from tilefuse.pictures.grid import center_crops, denormalize, eval_no_grad
from tilefuse.views import Augmentation, View

ROTATIONS = 4


class Rotation(PretextClassifier):
    """RotNet: by which multiple of 90° was the image rotated? Class k is k·90° anticlockwise.

    Gidaris et al., 2018, "Unsupervised Representation Learning by Predicting Image Rotations".

    Args:
        encoder: Maps images (B, C, H, W) to features (B, width).
        width: The encoder's feature dimension.
        augment: The augmentation that is applied before the rotation.
        hidden_width: The dimension of the head's two hidden layers.

    Example:
        >>> import torch
        >>> from tilefuse.methods import settings_for
        >>> method = settings_for("rotation", "tiny").build()
        >>> pixels = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
        >>> rotated, labels = method.views((pixels,), torch.Generator())
        >>> rotated.shape, labels[0]
        (torch.Size([4, 4, 3, 32, 32]), tensor([0, 1, 2, 3]))
    """

    def __init__(
        self, encoder: nn.Module, width: int, augment: Augmentation, *, hidden_width: int = 4096
    ) -> None:
        super().__init__()
        self.encoder, self.augment = encoder, augment
        self.head = nn.Sequential(
            hidden_layer(width, hidden_width),
            hidden_layer(hidden_width, hidden_width),
            nn.Linear(hidden_width, ROTATIONS),
        )

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        """Returns every image at all four angles (B, 4, C, H, W), and labels (B, 4)."""
        rotated = _all_rotations(augment_batch(self.augment, batch, generator, dtype=input_dtype(self)))
        return rotated, torch.arange(ROTATIONS, device=rotated.device).expand(len(rotated), -1)

    def logits(self, *inputs: Tensor) -> Tensor:
        features = encode_tiles(self.encoder, inputs[0])
        return self.head(features.flatten(0, 1)).unflatten(0, features.shape[:2])

    def pictures(self, batch: Batch, generator: torch.Generator) -> dict[str, Figure]:
        rotated = _all_rotations(center_crops(batch, self.encoder))
        with eval_no_grad(self):
            predicted = self.logits(rotated).argmax(-1).T.tolist()
        names = [f"turned {90 * k}°" for k in range(ROTATIONS)]
        columns = {name: denormalize(images) for name, images in zip(names, rotated.unbind(1), strict=True)}
        marks = {names[k]: [(f"{90 * x}°", x == k) for x in predicted[k]] for k in range(ROTATIONS)}
        return {"rotations": marked_grid("The angle that the network names", columns, marks)}


def _all_rotations(images: Tensor) -> Tensor:
    """(B, C, H, W) -> (B, 4, C, H, W). rot90 does not resample, so no artefact reveals the angle."""
    return torch.stack([images.rot90(k, (2, 3)) for k in range(ROTATIONS)], dim=1)


@dataclass(frozen=True, kw_only=True)
class RotationSettings(Settings):
    """Hyperparameters of RotNet, in addition to those of `Settings`.

    Attributes:
        crop_scale: The range of a crop's area, as a fraction of the image's.
        hidden_width: The dimension of the head's two hidden layers.

    Example:
        >>> from tilefuse.methods import settings_for
        >>> settings = settings_for("rotation", "paper", hidden_width=512)
        >>> settings.batch_size, settings.hidden_width
        (192, 512)
    """

    encoder: str = "resnet50"
    batch_size: int = 192
    epochs: int = 50
    optimizer: str = "sgd"
    learning_rate: float = 0.01
    weight_decay: float = 5e-4
    warmup: float = 0.0
    crop_scale: tuple[float, float] = (0.08, 1.0)
    hidden_width: int = 4096

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_fraction_range("crop_scale")
        self._check_at_least(1, "hidden_width")

    def open(self, data: Any) -> Images:
        """Reads central squares: resizing to a square blurs one axis more, which would reveal the angle."""
        return super().open(data).squares()

    def build(self) -> Rotation:
        encoder = self._pretext_encoder()
        view = View(self.image_size, scale=self.crop_scale)
        return with_sync_batch_norm(
            Rotation(encoder, output_width(encoder), view, hidden_width=self.hidden_width)
        )


PRESETS = {
    "tiny": RotationSettings(
        encoder="resnet_3stage_32px",
        image_size=32,
        batch_size=32,
        epochs=12,
        optimizer="adamw",
        learning_rate=3e-3,
        weight_decay=0.05,
        warmup=0.05,
        crop_scale=(0.6, 1.0),
        hidden_width=256,
    ),
    "paper": RotationSettings(lr_schedule="step", lr_steps=(0.3, 0.3), nesterov=True, weight_decay_on="all"),
}
