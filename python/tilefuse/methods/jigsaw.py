"""Jigsaw puzzles: classifying the permutation of an image's tiles."""

from dataclasses import dataclass

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from tilefuse.encoders.creation import check_size, output_width
from tilefuse.methods.base import Batch
from tilefuse.methods.common import augment_batch, with_sync_batch_norm
from tilefuse.methods.pretext import PretextClassifier, encode_tiles, hidden_layer
from tilefuse.methods.settings import Settings
from tilefuse.pictures.classification import jigsaw_figure
from tilefuse.pictures.grid import MAX_ROWS, eval_no_grad
from tilefuse.views import View
from tilefuse.views.tiles import crop_tiles, grid_corners, random_integers, standardize_tiles

TILES = 9
MAX_PERMUTATIONS = 10_000
_CANDIDATES = 30_000


def distant_permutations(count: int) -> Tensor:
    """Greedily selects permutations (count, 9) that maximise the minimum Hamming distance between them.

    Ties go to the largest mean distance, so that each tile appears in each position about equally often.
    """
    if not 2 <= count <= MAX_PERMUTATIONS:
        raise ValueError(f"permutations must be from 2 to {MAX_PERMUTATIONS:,}; got {count}")
    ordered = np.arange(TILES, dtype=np.int8)[:, None].repeat(_CANDIDATES, axis=1)
    candidates = np.random.default_rng(0).permuted(ordered, axis=0)
    nearest, total = np.full(_CANDIDATES, TILES, np.int32), np.zeros(_CANDIDATES, np.int32)
    chosen = []
    for _ in range(count):
        chosen.append(candidates[:, np.argmax(nearest * (TILES * count) + total)])
        distances = (candidates != chosen[-1][:, None]).sum(0, dtype=np.int8)
        nearest, total = np.minimum(nearest, distances), total + distances
    return torch.tensor(np.array(chosen), dtype=torch.int64)


class Jigsaw(PretextClassifier):
    """Jigsaw puzzles: which of a fixed set of permutations shuffled the image's nine tiles?

    Noroozi and Favaro, 2016, "Unsupervised Learning of Visual Representations by Solving Jigsaw Puzzles".

    A view is divided into 3×3 cells, and one tile is cropped at random from each. For class k, position i
    holds the tile of cell `permutations[k, i]`.

    Args:
        encoder: Maps tiles (B, C, T, T) to features (B, width).
        width: The encoder's feature dimension.
        view: The augmentation that is applied before the tiles are cropped.
        tile_size: T, in pixels.
        permutations: The number of classes, from 2 to 10,000.
        channel_jitter: Each channel of a tile is shifted independently by up to this many pixels.
        standardize: Whether to remove each tile's mean colour and contrast.
        tile_width: The dimension of the head's per-tile layer.
        hidden_width: The dimension of the head's layer over all nine tiles.

    Example:
        >>> import torch
        >>> from tilefuse.methods import settings_for
        >>> method = settings_for("jigsaw", "tiny", permutations=24).build()
        >>> pixels = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
        >>> tiles, labels = method.views((pixels,), torch.Generator())
        >>> tiles.shape, method.logits(tiles).shape
        (torch.Size([4, 9, 3, 10, 10]), torch.Size([4, 24]))
    """

    def __init__(
        self,
        encoder: nn.Module,
        width: int,
        view: View,
        *,
        tile_size: int = 64,
        permutations: int = 1000,
        channel_jitter: int = 2,
        standardize: bool = True,
        tile_width: int = 512,
        hidden_width: int = 4096,
    ) -> None:
        super().__init__()
        self.cell = view.size // 3
        if tile_size + channel_jitter > self.cell:
            raise ValueError(
                f"tile_size + channel_jitter must be at most a third of image_size, {self.cell}; "
                f"got {tile_size} + {channel_jitter}"
            )
        self.encoder, self.view = encoder, view
        self.tile_size, self.channel_jitter, self.standardize = tile_size, channel_jitter, standardize
        self.permutations: Tensor
        self.register_buffer("permutations", distant_permutations(permutations))
        self.tile_head = hidden_layer(width, tile_width)
        self.head = nn.Sequential(
            hidden_layer(TILES * tile_width, hidden_width), nn.Linear(hidden_width, permutations)
        )

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        """Returns shuffled tiles (B, 9, C, T, T) and labels (B,)."""
        tiles, labels = self._puzzles(augment_batch(self.view, batch, generator), generator)
        return self._preprocess(tiles), labels

    def logits(self, *inputs: Tensor) -> Tensor:
        features = encode_tiles(self.encoder, inputs[0])
        return self.head(self.tile_head(features.flatten(0, 1)).view(len(features), -1))

    def warning(self) -> str | None:
        if 2 * self.tile_size < self.cell:
            return f"tiles of {self.tile_size} pixels show little of cells of {self.cell}: raise tile_size"
        return None

    def pictures(self, batch: Batch, generator: torch.Generator) -> dict[str, Figure]:
        windows = augment_batch(self.view, tuple(x[:MAX_ROWS] for x in batch), generator)
        tiles, labels = self._puzzles(windows, generator)
        with eval_no_grad(self):
            predicted = self.logits(self._preprocess(tiles)).argmax(1)
        orders = self.permutations[predicted], self.permutations[labels]
        return {"puzzles": jigsaw_figure(windows, tiles, self._preprocess(tiles), *orders)}

    def _puzzles(self, windows: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        count, slack = len(windows), self.cell - self.tile_size - self.channel_jitter
        labels = random_integers(len(self.permutations), (count,), generator, windows)
        cells = grid_corners(3, self.cell, windows.device)[self.permutations[labels], None]
        offsets = random_integers(slack + 1, (count, TILES, 1, 2), generator, windows)
        shifts = random_integers(self.channel_jitter + 1, (count, TILES, 3, 2), generator, windows)
        return crop_tiles(windows, cells + offsets + shifts, self.tile_size), labels

    def _preprocess(self, tiles: Tensor) -> Tensor:
        return standardize_tiles(tiles) if self.standardize else tiles


@dataclass(frozen=True, kw_only=True)
class JigsawSettings(Settings):
    """Hyperparameters of jigsaw puzzles, in addition to those of `Settings`.

    Attributes:
        crop_scale: The range of a crop's area, as a fraction of the image's.
        tile_size: The side of a tile, in pixels. With `channel_jitter`, at most a third of `image_size`.
        permutations: The number of classes, from 2 to 10,000.
        grey: The probability that an image is converted to greyscale.
        channel_jitter: The maximum shift of a tile's channels, in pixels, to hide chromatic aberration.
        standardize: Whether to remove each tile's mean colour and contrast.
        tile_width: The dimension of the head's per-tile layer.
        hidden_width: The dimension of the head's layer over all nine tiles.

    Example:
        >>> from tilefuse.methods import settings_for
        >>> settings = settings_for("jigsaw", "paper", permutations=100)
        >>> settings.image_size, settings.tile_size, settings.permutations
        (225, 64, 100)
    """

    encoder: str = "resnet50"
    image_size: int = 225
    batch_size: int = 256
    epochs: int = 70
    optimizer: str = "sgd"
    learning_rate: float = 0.01
    weight_decay: float = 5e-4
    warmup: float = 0.0
    crop_scale: tuple[float, float] = (0.5, 0.8)
    tile_size: int = 64
    permutations: int = 1000
    grey: float = 0.3
    channel_jitter: int = 2
    standardize: bool = True
    tile_width: int = 512
    hidden_width: int = 4096

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_fraction_range("crop_scale")
        self._check_at_least(2, "batch_size", "tile_size")
        self._check_at_least(1, "tile_width", "hidden_width")
        self._check_at_least(0, "channel_jitter")
        self._check_fraction("grey")

    def build(self) -> Jigsaw:
        encoder = self._pretext_encoder()
        check_size(encoder, self.tile_size, "tile_size")
        method = Jigsaw(
            encoder,
            output_width(encoder),
            View(self.image_size, scale=self.crop_scale, grey=self.grey),
            tile_size=self.tile_size,
            permutations=self.permutations,
            channel_jitter=self.channel_jitter,
            standardize=self.standardize,
            tile_width=self.tile_width,
            hidden_width=self.hidden_width,
        )
        return with_sync_batch_norm(method)


PRESETS = {
    "tiny": JigsawSettings(
        encoder="resnet_2stage_32px",
        image_size=36,
        batch_size=64,
        epochs=22,
        optimizer="adamw",
        learning_rate=3e-3,
        weight_decay=0.05,
        warmup=0.05,
        crop_scale=(0.6, 1.0),
        tile_size=10,
        permutations=100,
        channel_jitter=0,
        tile_width=64,
        hidden_width=256,
    ),
    "paper": JigsawSettings(lr_schedule="step", lr_steps=(2 / 7, 2 / 7)),
}
