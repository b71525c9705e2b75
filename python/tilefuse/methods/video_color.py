"""Video colourisation (Vondrick et al., 2018): to copy colours between grey frames, learn to track."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

from tilefuse import affinity_readout
from tilefuse.data import Images
from tilefuse.encoders import create_channel_encoder
from tilefuse.encoders.channels import LAB_UNIT
from tilefuse.methods.base import Batch
from tilefuse.methods.palette import Palette
from tilefuse.methods.parts import sizes_of, with_global_batch_norm
from tilefuse.methods.pretext import Pretext
from tilefuse.methods.settings import Settings
from tilefuse.pictures.sheet import ROWS, sheet, shown
from tilefuse.views import View
from tilefuse.views.color import lab_to_rgb, rgb_to_lab
from tilefuse.views.stacks import stack_views

_LEAST_CHANCE = 1e-4  # a colour that no reference has cannot be copied, and must not cost infinity
_LEAST_COLOR = 0.5  # Lab units


class VideoColor(Pretext):
    """Trains on batches of `(clips,)`: (B, F, 3, H, W), sRGB in [0, 1].

    The last frame is the target, and those before it are the references. The encoder maps grey frames
    (N, 1, H, W) to feature maps (N, width, h, w). With `bins`, colours are that many classes, and the loss
    is cross-entropy. With no `embedding_width`, the encoder's own features are compared.
    """

    def __init__(
        self,
        encoder: nn.Module,
        width: int,
        *,
        embedding_width: int | None = 64,
        temperature: float = 0.05,
        bins: int | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.temperature = encoder, temperature
        self.embedding = nn.Linear(width, embedding_width, bias=False) if embedding_width else nn.Identity()
        self.palette = Palette(bins) if bins else None

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        """Lab's lightness (B, F, 1, H, W), which the encoder sees, and its colours ab (B, F, 2, H, W)."""
        (clips,) = batch
        return rgb_to_lab(clips).split([1, 2], dim=2)

    def predict(self, grey: Tensor, reference_colors: Tensor) -> Tensor:
        """The target's colours (B, C, h, w), copied from the references' (B, F-1, C, H, W)."""
        features = self._embed(grey)
        return self._copy(features, _cells(reference_colors, features)).movedim(-1, 1)

    def forward(self, grey: Tensor, colors: Tensor) -> Tensor:
        features = self._embed(grey)
        cells = _cells(colors, features)
        if self.palette is None:
            guess = self._copy(features, cells[:, :-1])
            loss = F.smooth_l1_loss(guess, cells[:, -1])
        else:
            classes = self.palette(cells)
            chances = self._copy(features, classes[:, :-1]).to(classes.dtype)
            loss = -((chances * classes[:, -1]).sum(-1) + _LEAST_CHANCE).log().mean()
            guess = (chances.detach()[..., None] * self.palette.centers).sum(-2)
        true = cells[:, -1]
        # Of the prediction, of the last reference as it stands, and of no colour at all.
        errors = {
            "color_error": guess.detach() - true,
            "same_place_error": cells[:, -2] - true,
            "grey_error": true,
        }
        self.figures = {name: x.norm(dim=-1).mean() for name, x in errors.items()}
        return loss

    def warning(self) -> str | None:
        if self.figures and self.figures["grey_error"] < _LEAST_COLOR:
            return "the frames are grey, so copying their colours teaches nothing"
        return None

    def _maps(self, grey: Tensor) -> Tensor:
        return self.encoder(grey)

    def _embed(self, grey: Tensor) -> Tensor:
        """Unit features (B, F, h, w, D)."""
        if grey.shape[1] < 2:
            raise ValueError(f"a clip needs a reference frame and a target frame; got {grey.shape[1]} frame")
        maps = self._maps(grey.flatten(0, 1) / LAB_UNIT - 1)
        return F.normalize(self.embedding(maps.movedim(1, -1)), dim=-1).unflatten(0, grey.shape[:2])

    def _copy(self, features: Tensor, values: Tensor) -> Tensor:
        """The references' `values` (B, F-1, h, w, C), carried to the target (B, h, w, C)."""
        references, target = features[:, :-1].flatten(1, 3), features[:, -1].flatten(1, 2)
        copied = affinity_readout(references, target, values.flatten(1, 3), temperature=self.temperature)
        return copied.unflatten(1, features.shape[2:4])


def _cells(colors: Tensor, features: Tensor) -> Tensor:
    """(B, F, C, H, W) -> the mean colour at each place of the features, (B, F, h, w, C)."""
    pooled = F.adaptive_avg_pool2d(colors.flatten(0, 1), (features.shape[2], features.shape[3]))
    return pooled.movedim(1, -1).unflatten(0, colors.shape[:2])


class _OnExcerpts(VideoColor):
    """Trains a `ChannelEncoder` on `open_clips`' batches: frames stacked along the channels, and sizes."""

    encoder: Any

    def __init__(self, encoder: Any, view: View, shake: float, **options: Any) -> None:
        super().__init__(encoder, encoder.num_features, **options)
        self.view, self.shake = view, shake

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        return self._lab(self.view, batch, generator)

    def pictures(self, batch: Batch, generator: torch.Generator) -> dict[str, Figure]:
        with shown(self):
            grey, colors = self._lab(replace(self.view, jitter=0), tuple(x[:ROWS] for x in batch), generator)
            guess = F.interpolate(self.predict(grey, colors[:, :-1]), grey.shape[-2:], mode="bilinear")
        columns = {
            "reference": (grey[:, -2], colors[:, -2]),
            "grey target": (grey[:, -1], torch.zeros_like(guess)),
            "prediction": (grey[:, -1], guess),
            "truth": (grey[:, -1], colors[:, -1]),
        }
        frames = {name: lab_to_rgb(torch.cat(lab, dim=1)) for name, lab in columns.items()}
        return {"colors": sheet("Colours copied between frames", frames)}

    def _lab(self, view: View, batch: Batch, generator: torch.Generator) -> Batch:
        clips = stack_views(view, batch[0], generator, sizes_of(batch), self.shake)
        return super().views((clips,), generator)

    def _maps(self, grey: Tensor) -> Tensor:
        return self.encoder.branches["l"].forward_features(grey)


@dataclass(frozen=True, kw_only=True)
class VideoColorSettings(Settings):
    for_tracking = True

    encoder: str = "resnet18"
    image_size: int = 256
    batch_size: int = 32
    epochs: int = 1
    learning_rate: float = 1e-3
    final_learning_rate: float = 1e-4
    weight_decay: float = 0.0
    warmup: float = 0.0
    references: int = 3
    frame_gap: int = 5
    crop_scale: tuple[float, float] = (1.0, 1.0)
    shake: float = 0.0
    color: float = 0.0
    bins: int | None = 16
    embedding_width: int | None = 64
    temperature: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        self._range_of_shares("crop_scale")
        self._up_to(2, "color")
        self._at_least(1, "references", "frame_gap", "embedding_width")
        self._at_least(2, "bins")
        self._share("shake")
        self._positive("temperature")

    def open(self, data: Any) -> Images:
        from tilefuse.data.clips import open_clips

        return open_clips(data, self.references + 1, self.frame_gap)

    def build(self) -> VideoColor:
        spreads: dict[str, Any] = dict.fromkeys(("brightness", "contrast", "saturation"), 0.4 * self.color)
        view = View(
            self.image_size,
            scale=self.crop_scale,
            jitter=float(self.color > 0),
            **spreads,
            hue=0.25 * self.color,
            mean=(0, 0, 0),
            std=(1, 1, 1),
        )
        method = _OnExcerpts(
            create_channel_encoder(self.encoder, self.image_size, ["l"], output_stride=8),
            view,
            self.shake,
            embedding_width=self.embedding_width,
            temperature=self.temperature,
            bins=self.bins,
        )
        return with_global_batch_norm(method)


PRESETS = {
    "tiny": VideoColorSettings(
        encoder="resnet_stride8",
        image_size=128,
        batch_size=8,
        epochs=100,
        learning_rate=3e-3,
        final_learning_rate=0.0,
        weight_decay=0.05,
        warmup=0.05,
        references=1,
        frame_gap=6,
        crop_scale=(0.15, 0.7),
        shake=0.2,
        color=1.0,
        bins=None,
    ),
    "paper": VideoColorSettings(),
}
