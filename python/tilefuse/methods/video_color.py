"""Video colourisation: learning to track by copying colours between frames."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

from tilefuse import affinity_readout
from tilefuse.data import Images
from tilefuse.encoders.channels import LAB_UNIT
from tilefuse.methods.base import Batch
from tilefuse.methods.common import sizes_of, with_sync_batch_norm
from tilefuse.methods.palette import Palette
from tilefuse.methods.pretext import Pretext
from tilefuse.methods.settings import Settings
from tilefuse.pictures.grid import MAX_ROWS, eval_no_grad, image_grid
from tilefuse.views import View
from tilefuse.views.color import lab_to_rgb, rgb_to_lab
from tilefuse.views.stacks import stack_views

_MIN_PROBABILITY = 1e-4  # keeps the loss finite for a colour that is in no reference frame
_MIN_CHROMA = 0.5  # in Lab units; frames with less count as grey


class VideoColor(Pretext):
    """Video colourisation: colours a grey frame by attending to reference frames and copying their colours.

    Vondrick et al., 2018, "Tracking Emerges by Colorizing Videos".

    A batch is `(clips,)`, of shape (B, F, 3, H, W), sRGB in [0, 1]. The last frame is the target, and the
    others are the references.

    Args:
        encoder: Maps grey frames (N, 1, H, W) to feature maps (N, width, h, w).
        width: The encoder's feature dimension.
        embedding_width: The output dimension of a linear layer after the encoder, or None for no layer.
        temperature: Divides the cosine similarities before the softmax.
        bins: The number of k-means colour classes for a cross-entropy loss, or None for smooth L1 on ab.

    Example:
        >>> import torch
        >>> from tilefuse.encoders import convnet
        >>> from tilefuse.methods import VideoColor
        >>> method = VideoColor(convnet(1, [16], [2]), 16)
        >>> grey, colors = method.views((torch.rand(2, 3, 3, 16, 16),), torch.Generator())
        >>> method.predict(grey, colors[:, :-1]).shape, method(grey, colors).shape
        (torch.Size([2, 2, 8, 8]), torch.Size([]))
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
        """Returns Lab's lightness (B, F, 1, H, W), the encoder's input, and ab (B, F, 2, H, W)."""
        (clips,) = batch
        return rgb_to_lab(clips).split([1, 2], dim=2)

    def predict(self, grey: Tensor, reference_colors: Tensor) -> Tensor:
        """Predicts the target frame's colours (B, C, h, w) from the references' (B, F-1, C, H, W)."""
        features = self._embed(grey)
        return self._copy_from_references(features, _pool_colors(reference_colors, features)).movedim(-1, 1)

    def forward(self, grey: Tensor, colors: Tensor) -> Tensor:
        """Returns the loss of the target frame's predicted colours. The arguments come from `views`."""
        features = self._embed(grey)
        pooled = _pool_colors(colors, features)
        if self.palette is None:
            predicted = self._copy_from_references(features, pooled[:, :-1])
            loss = F.smooth_l1_loss(predicted, pooled[:, -1])
        else:
            classes = self.palette(pooled)
            probs = self._copy_from_references(features, classes[:, :-1]).to(classes.dtype)
            loss = -((probs * classes[:, -1]).sum(-1) + _MIN_PROBABILITY).log().mean()
            predicted = (probs.detach()[..., None] * self.palette.centers).sum(-2)
        true = pooled[:, -1]
        # The prediction's error, and two baselines: copying the last reference, and predicting grey.
        errors = {
            "color_error": predicted.detach() - true,
            "same_place_error": pooled[:, -2] - true,
            "grey_error": true,
        }
        self.figures = {name: x.norm(dim=-1).mean() for name, x in errors.items()}
        return loss

    def warning(self) -> str | None:
        if self.figures and self.figures["grey_error"] < _MIN_CHROMA:
            return "the frames are grey, so copying their colours teaches nothing"
        return None

    def _feature_maps(self, grey: Tensor) -> Tensor:
        return self.encoder(grey)

    def _embed(self, grey: Tensor) -> Tensor:
        """L2-normalised features (B, F, h, w, D)."""
        if grey.shape[1] < 2:
            raise ValueError(f"a clip needs a reference frame and a target frame; got {grey.shape[1]} frame")
        maps = self._feature_maps(grey.flatten(0, 1) / LAB_UNIT - 1)
        return F.normalize(self.embedding(maps.movedim(1, -1)), dim=-1).unflatten(0, grey.shape[:2])

    def _copy_from_references(self, features: Tensor, values: Tensor) -> Tensor:
        """Attention from the target to the references: `values` (B, F-1, h, w, C) -> (B, h, w, C)."""
        references, target = features[:, :-1].flatten(1, 3), features[:, -1].flatten(1, 2)
        copied = affinity_readout(references, target, values.flatten(1, 3), temperature=self.temperature)
        return copied.unflatten(1, features.shape[2:4])


def _pool_colors(colors: Tensor, features: Tensor) -> Tensor:
    """Average-pools colours (B, F, C, H, W) to the features' resolution: (B, F, h, w, C)."""
    pooled = F.adaptive_avg_pool2d(colors.flatten(0, 1), (features.shape[2], features.shape[3]))
    return pooled.movedim(1, -1).unflatten(0, colors.shape[:2])


class ClipVideoColor(VideoColor):
    """VideoColor for a `ChannelEncoder` and `open_clips` batches: frames (B, 3·F, H, W) and sizes."""

    encoder: Any

    def __init__(self, encoder: Any, view: View, shake: float, **options: Any) -> None:
        super().__init__(encoder, encoder.num_features, **options)
        self.view, self.shake = view, shake

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        return self._lab_views(self.view, batch, generator)

    def pictures(self, batch: Batch, generator: torch.Generator) -> dict[str, Figure]:
        with eval_no_grad(self):
            grey, colors = self._lab_views(
                replace(self.view, jitter=0), tuple(x[:MAX_ROWS] for x in batch), generator
            )
            predicted = F.interpolate(self.predict(grey, colors[:, :-1]), grey.shape[-2:], mode="bilinear")
        columns = {
            "reference": (grey[:, -2], colors[:, -2]),
            "grey target": (grey[:, -1], torch.zeros_like(predicted)),
            "prediction": (grey[:, -1], predicted),
            "truth": (grey[:, -1], colors[:, -1]),
        }
        frames = {name: lab_to_rgb(torch.cat(lab, dim=1)) for name, lab in columns.items()}
        return {"colors": image_grid("Colours copied between frames", frames)}

    def _lab_views(self, view: View, batch: Batch, generator: torch.Generator) -> Batch:
        clips = stack_views(view, batch[0], generator, sizes_of(batch), self.shake)
        return super().views((clips,), generator)

    def _feature_maps(self, grey: Tensor) -> Tensor:
        return self.encoder.branches["l"].forward_features(grey)


_OnExcerpts = ClipVideoColor  # the name that older pickles refer to


@dataclass(frozen=True, kw_only=True)
class VideoColorSettings(Settings):
    """Hyperparameters of video colourisation, in addition to those of `Settings`.

    Attributes:
        references: The number of reference frames before the target frame.
        frame_gap: A sample's frames are evenly spaced, at a random stride from 1 to this.
        crop_scale: The range of a crop's area, as a fraction of the frame's. It is drawn once per sample.
        shake: Each frame's crop is shifted by up to this fraction of its side, to simulate camera shake.
        color: The strength of the colour jitter, from 0 to 2. It is drawn once per sample.
        bins: The number of k-means colour classes for a cross-entropy loss, or None for smooth L1 on ab.
        embedding_width: The output dimension of a linear layer used only in training, or None for no layer.
        temperature: Divides the cosine similarities before the softmax.

    Example:
        >>> from tilefuse.methods import settings_for
        >>> settings = settings_for("video-color", "paper", references=2)
        >>> settings.bins, settings.references
        (16, 2)
    """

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
        self._check_fraction_range("crop_scale")
        self._check_up_to(2, "color")
        self._check_at_least(1, "references", "frame_gap", "embedding_width")
        self._check_at_least(2, "bins")
        self._check_fraction("shake")
        self._check_positive("temperature")

    def open(self, data: Any) -> Images:
        from tilefuse.data.clips import open_clips

        return open_clips(data, self.references + 1, self.frame_gap)

    def build(self) -> VideoColor:
        strengths: dict[str, Any] = dict.fromkeys(("brightness", "contrast", "saturation"), 0.4 * self.color)
        view = View(
            self.image_size,
            scale=self.crop_scale,
            jitter=float(self.color > 0),
            **strengths,
            hue=0.25 * self.color,
            mean=(0, 0, 0),
            std=(1, 1, 1),
        )
        method = ClipVideoColor(
            self._channel_encoder(["l"], output_stride=8),
            view,
            self.shake,
            embedding_width=self.embedding_width,
            temperature=self.temperature,
            bins=self.bins,
        )
        return with_sync_batch_norm(method)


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
