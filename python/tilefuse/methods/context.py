"""Context prediction: classifying the relative position of two patches."""

from dataclasses import dataclass

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from tilefuse.encoders.creation import check_size, output_width
from tilefuse.methods.base import Batch
from tilefuse.methods.common import augment_batch, with_sync_batch_norm
from tilefuse.methods.pretext import PretextClassifier, encode_tiles, hidden_layer
from tilefuse.methods.settings import Settings
from tilefuse.pictures.classification import context_figure
from tilefuse.pictures.grid import MAX_ROWS, eval_no_grad
from tilefuse.views import View
from tilefuse.views.tiles import (
    crop_tiles,
    drop_colors,
    grid_corners,
    pixelate,
    random_integers,
    standardize_tiles,
)

# The classes: (row, column) offsets from the centre patch to its neighbour.
DIRECTIONS = [(down, right) for down in (-1, 0, 1) for right in (-1, 0, 1) if down or right]


class Context(PretextClassifier):
    """Context prediction: in which of eight directions from a patch does a second patch lie?

    Doersch et al., 2015, "Unsupervised Visual Representation Learning by Context Prediction".

    A grid of 3×3 patches, or 2×2 if that does not fit, is placed at random in each view. Each patch is
    encoded once. A view gives eight pairs of patches, one per direction.

    Args:
        encoder: Maps patches (B, C, P, P) to features (B, width).
        width: The encoder's feature dimension.
        view: The augmentation that is applied before the patches are cropped.
        patch_size: P, in pixels.
        gap: The gap between adjacent patches, in pixels.
        jitter: Each patch is shifted by up to this many pixels. At most `gap / 2`.
        color_drop: The probability that a patch keeps only one colour channel.
        pixelation: The probability that a patch is downsampled and upsampled again.
        standardize: Whether to remove each patch's mean colour and contrast.
        hidden_width: The dimension of the head's two hidden layers.

    Example:
        >>> import torch
        >>> from tilefuse.methods import settings_for
        >>> method = settings_for("context", "tiny").build()
        >>> pixels = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
        >>> patches, pairs, labels = method.views((pixels,), torch.Generator())
        >>> patches.shape, method.logits(patches, pairs).shape
        (torch.Size([4, 4, 3, 12, 12]), torch.Size([4, 8, 8]))
    """

    def __init__(
        self,
        encoder: nn.Module,
        width: int,
        view: View,
        *,
        patch_size: int = 96,
        gap: int = 48,
        jitter: int = 7,
        color_drop: float = 1.0,
        pixelation: float = 0.33,
        standardize: bool = True,
        hidden_width: int = 4096,
    ) -> None:
        super().__init__()
        if 2 * jitter > gap:
            raise ValueError(f"jitter must be at most half of gap, {gap}, or patches overlap; got {jitter}")
        available = view.size + gap - 2 * jitter
        self.count = min(available // (patch_size + gap), 3)  # patches per side of the grid
        self.slack = available - self.count * (patch_size + gap)  # pixels by which the grid can move
        if self.count < 2:
            raise ValueError(
                f"image_size must hold two patches with their gap and jitter, "
                f"{2 * patch_size + gap + 2 * jitter} pixels; got {view.size}"
            )
        self.encoder, self.view = encoder, view
        self.patch_size, self.gap, self.jitter = patch_size, gap, jitter
        self.color_drop, self.pixelation, self.standardize = color_drop, pixelation, standardize
        self.directions: Tensor
        self.register_buffer("directions", torch.tensor(DIRECTIONS), persistent=False)
        self.head = nn.Sequential(
            hidden_layer(2 * width, hidden_width),
            hidden_layer(hidden_width, hidden_width),
            nn.Linear(hidden_width, len(DIRECTIONS)),
        )

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        """Returns patches (B, N, C, P, P), each pair's patch indices (B, 8, 2), and labels (B, 8)."""
        images = augment_batch(self.view, batch, generator)
        patches, pairs = self._patches(images, generator)[0], self._pairs(images, generator)
        return patches, pairs, torch.arange(len(DIRECTIONS), device=pairs.device).expand(len(pairs), -1)

    def logits(self, *inputs: Tensor) -> Tensor:
        patches, pairs = inputs
        features = encode_tiles(self.encoder, patches)
        pair_features = features.take_along_dim(pairs.flatten(1)[..., None], dim=1).view(
            -1, 2 * features.shape[2]
        )
        return self.head(pair_features).unflatten(0, pairs.shape[:2])

    def warning(self) -> str | None:
        if 2 * self.slack > self.view.size:
            return f"patches of {self.patch_size} pixels show little of the image: raise patch_size and gap"
        return None

    def pictures(self, batch: Batch, generator: torch.Generator) -> dict[str, Figure]:
        images = augment_batch(self.view, tuple(x[:MAX_ROWS] for x in batch), generator)
        (patches, corners), pairs = self._patches(images, generator), self._pairs(images, generator)
        rows = torch.arange(len(images), device=images.device)
        labels = rows % len(DIRECTIONS)
        with eval_no_grad(self):
            probs = self.logits(patches, pairs)[rows, labels].softmax(1)
        pair = rows[:, None], pairs[rows, labels]
        return {"neighbours": context_figure(images, patches[pair], corners[pair], probs, labels)}

    def _patches(self, images: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Returns the augmented patches (B, N, C, P, P) and their top left corners (B, N, 2)."""
        grid = grid_corners(self.count, self.patch_size + self.gap, images.device)
        origins = random_integers(self.slack + 1, (len(images), 1, 2), generator, images)
        shifts = random_integers(2 * self.jitter + 1, (len(images), *grid.shape), generator, images)
        corners = grid + origins + shifts
        patches = crop_tiles(images, corners[:, :, None], self.patch_size)
        if self.pixelation:
            patches = pixelate(patches, self.pixelation, generator)
        if self.color_drop:
            patches = drop_colors(patches, self.color_drop, generator)
        return standardize_tiles(patches) if self.standardize else patches, corners

    def _pairs(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """For each direction, the indices of a random patch and of its neighbour there: (B, 8, 2)."""
        steps, choices = self.directions, self.count * (self.count - 1)
        draws = random_integers(choices, (len(images), *steps.shape), generator, images)
        centres = draws % (self.count - steps.abs()) + (steps < 0)
        cells = torch.stack([centres, centres + steps], dim=2)
        return cells[..., 0] * self.count + cells[..., 1]


@dataclass(frozen=True, kw_only=True)
class ContextSettings(Settings):
    """Hyperparameters of context prediction, in addition to those of `Settings`.

    Attributes:
        crop_scale: The range of a crop's area, as a fraction of the image's.
        patch_size: The side of a patch, in pixels.
        gap: The gap between adjacent patches, in pixels, so that edges do not continue across them.
        jitter: Each patch is shifted by up to this many pixels. At most `gap / 2`.
        color_drop: The probability that a patch keeps only one channel, to hide chromatic aberration.
        pixelation: The probability that a patch is downsampled and upsampled again.
        standardize: Whether to remove each patch's mean colour and contrast.
        hidden_width: The dimension of the head's two hidden layers.

    Example:
        >>> from tilefuse.methods import settings_for
        >>> settings = settings_for("context", "paper", jitter=4)
        >>> settings.patch_size, settings.gap, settings.jitter
        (96, 48, 4)
    """

    encoder: str = "resnet50"
    image_size: int = 448
    batch_size: int = 56
    epochs: int = 65
    optimizer: str = "sgd"
    learning_rate: float = 0.01
    weight_decay: float = 0.0
    warmup: float = 0.0
    crop_scale: tuple[float, float] = (0.4, 1.0)
    patch_size: int = 96
    gap: int = 48
    jitter: int = 7
    color_drop: float = 1.0
    pixelation: float = 0.33
    standardize: bool = True
    hidden_width: int = 4096

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_fraction_range("crop_scale")
        self._check_at_least(2, "patch_size")
        self._check_at_least(1, "hidden_width")
        self._check_at_least(0, "gap", "jitter")
        self._check_fraction("color_drop", "pixelation")

    def build(self) -> Context:
        encoder = self._pretext_encoder()
        check_size(encoder, self.patch_size, "patch_size")
        method = Context(
            encoder,
            output_width(encoder),
            View(self.image_size, scale=self.crop_scale),
            patch_size=self.patch_size,
            gap=self.gap,
            jitter=self.jitter,
            color_drop=self.color_drop,
            pixelation=self.pixelation,
            standardize=self.standardize,
            hidden_width=self.hidden_width,
        )
        return with_sync_batch_norm(method)


PRESETS = {
    "tiny": ContextSettings(
        encoder="resnet_2stage_32px",
        image_size=32,
        batch_size=64,
        epochs=32,
        optimizer="adamw",
        learning_rate=3e-3,
        weight_decay=0.05,
        warmup=0.05,
        crop_scale=(0.6, 1.0),
        patch_size=12,
        gap=3,
        jitter=1,
        color_drop=0.0,
        pixelation=0.0,
        hidden_width=256,
    ),
    "paper": ContextSettings(lr_schedule="constant"),
}
