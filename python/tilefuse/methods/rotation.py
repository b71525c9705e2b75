"""RotNet (Gidaris et al., 2018): to tell how an image was turned, recognise what is in it."""

from dataclasses import dataclass
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from tilefuse.data import Images
from tilefuse.encoders import create_encoder
from tilefuse.methods.base import Batch
from tilefuse.methods.parts import augmented, input_dtype, with_global_batch_norm
from tilefuse.methods.pretext import Quiz, each_tile, hidden_layer
from tilefuse.methods.settings import Settings
from tilefuse.pictures.guesses import marked_sheet
from tilefuse.pictures.sheet import colors, plain_views, shown
from tilefuse.views import Augmentation, View

TURNS = 4


class Rotation(Quiz):
    """The encoder maps images (B, C, H, W) to features (B, width). Class k is k quarter turns to the left."""

    def __init__(
        self, encoder: nn.Module, width: int, augment: Augmentation, *, hidden_width: int = 4096
    ) -> None:
        super().__init__()
        self.encoder, self.augment = encoder, augment
        self.head = nn.Sequential(
            hidden_layer(width, hidden_width),
            hidden_layer(hidden_width, hidden_width),
            nn.Linear(hidden_width, TURNS),
        )

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        """Every image at all four angles (B, 4, C, H, W), and their classes (B, 4)."""
        turned = _turned(augmented(self.augment, batch, generator, dtype=input_dtype(self)))
        return turned, torch.arange(TURNS, device=turned.device).expand(len(turned), -1)

    def logits(self, *questions: Tensor) -> Tensor:
        features = each_tile(self.encoder, questions[0])
        return self.head(features.flatten(0, 1)).unflatten(0, features.shape[:2])

    def pictures(self, batch: Batch, generator: torch.Generator) -> dict[str, Figure]:
        turned = _turned(plain_views(batch, self.encoder))
        with shown(self):
            guesses = self.logits(turned).argmax(-1).T.tolist()
        names = [f"turned {90 * turn}°" for turn in range(TURNS)]
        columns = {name: colors(images) for name, images in zip(names, turned.unbind(1), strict=True)}
        marks = {names[turn]: [(f"{90 * x}°", x == turn) for x in guesses[turn]] for turn in range(TURNS)}
        return {"rotations": marked_sheet("The angle that the network names", columns, marks)}


def _turned(images: Tensor) -> Tensor:
    """Quarter turns only move pixels, so no trace of resampling tells the angle."""
    return torch.stack([images.rot90(turn, (2, 3)) for turn in range(TURNS)], dim=1)


@dataclass(frozen=True, kw_only=True)
class RotationSettings(Settings):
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
        self._range_of_shares("crop_scale")
        self._at_least(1, "hidden_width")

    def open(self, data: Any) -> Images:
        """A wide photograph that was squeezed onto a square would betray its angle by its blurrier axis."""
        return super().open(data).squares()

    def build(self) -> Rotation:
        encoder = create_encoder(self.encoder, self.image_size)
        view = View(self.image_size, scale=self.crop_scale)
        return with_global_batch_norm(
            Rotation(encoder, encoder.num_features, view, hidden_width=self.hidden_width)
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
    "paper": RotationSettings(),
}
