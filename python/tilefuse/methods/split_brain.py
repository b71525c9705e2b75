"""Split-brain autoencoders: two half-networks predict each other's input channels."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

from tilefuse.data import Images
from tilefuse.data.images import log
from tilefuse.data.rgbd import open_rgbd
from tilefuse.encoders.channels import lab_channels
from tilefuse.methods.base import Batch
from tilefuse.methods.common import sizes_of
from tilefuse.methods.cross_channel import CrossChannel, CrossChannelSettings
from tilefuse.methods.targets import Regression, color_bins, lightness_bins
from tilefuse.pictures.channels import depth_figure
from tilefuse.pictures.grid import MAX_ROWS
from tilefuse.views import View
from tilefuse.views.stacks import stack_views
from tilefuse.views.view import mean_and_std


class ColorAndDepth(CrossChannel):
    """Split-brain on RGB-D. A batch's images are uint8 (B, 6, H, W): RGB, then HHA.

    HHA is 0 where depth is missing, and those pixels are excluded from the depth loss.
    """

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        """Returns normalised RGB, HHA in [0, 1], and each pixel's valid fraction (B, 1, H, W)."""
        return self._views(self.view, batch, generator)

    def channels(self, *views: Tensor) -> dict[str, Tensor]:
        rgb, hha, valid = views
        return lab_channels(rgb) | {"rgb": rgb, "hha": 2 * hha - 1, "valid": valid}

    def truth(self, channels: dict[str, Tensor], name: str) -> tuple[Tensor, Tensor]:
        truth, all_valid = super().truth(channels, name)
        if name != "hha":
            return truth, all_valid
        valid = F.adaptive_avg_pool2d(channels["valid"], self.output_size)
        return (truth + 1) / valid.clamp(min=1e-3) - 1, valid[:, 0]  # the mean over valid pixels

    def pictures(self, batch: Batch, generator: torch.Generator) -> dict[str, Figure]:
        centre = View(self.view.size, scale=(2.0, 2.0), ratio=(1.0, 1.0), flip=0.0)  # the largest square
        channels = self.channels(*self._views(centre, tuple(x[:MAX_ROWS] for x in batch), generator))
        return {"predictions": depth_figure(channels, self._predicted_channels(channels))}

    def _views(self, view: View, batch: Batch, generator: torch.Generator) -> Batch:
        pixels, sizes = batch[0], sizes_of(batch)
        if pixels.shape[1] != 6 or pixels.dtype != torch.uint8:
            raise ValueError(f"RGB-D needs uint8 (B, 6, H, W); got {pixels.dtype} {tuple(pixels.shape)}")
        stack = torch.cat([pixels, (pixels[:, 3:4].clamp(max=1) * 255).expand(-1, 3, -1, -1)], dim=1)
        unnormalized = dataclasses.replace(view, mean=(0.0, 0.0, 0.0), std=(1.0, 1.0, 1.0))
        rgb, hha, valid = stack_views(unnormalized, stack, generator, sizes).unbind(1)
        mean, std = mean_and_std(rgb, view.mean, view.std)
        return (rgb - mean) / std, hha, valid[:, :1]


@dataclass(frozen=True, kw_only=True)
class SplitBrainSettings(CrossChannelSettings):
    """Hyperparameters of split-brain autoencoders, in addition to those of `CrossChannelSettings`.

    Zhang et al., 2017, "Split-Brain Autoencoders: Unsupervised Learning by Cross-Channel Prediction". The
    method is a `CrossChannel` with two branches.

    Attributes:
        channels: "lab" predicts ab from L and L from ab. "rgbd" predicts depth from colour and vice versa.
        field_of_view: The depth camera's horizontal field of view, in degrees. The default is NYU Depth's.
        farthest: The distance in metres that 255 stands for in an 8-bit depth map.

    Example:
        >>> from tilefuse.methods import settings_for
        >>> settings = settings_for("split-brain", "paper", channels="rgbd")
        >>> settings.channels, settings.field_of_view
        ('rgbd', 63.3)
    """

    image_size: int = 180
    output_size: int = 12
    channels: str = "lab"
    field_of_view: float = 63.3
    farthest: float = 5.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_choice(("lab", "rgbd"), "channels")
        self._check_positive("farthest")
        if not 0 < self.field_of_view < 180:
            raise ValueError(f"field_of_view must be between 0 and 180 degrees; got {self.field_of_view}")

    def open(self, data: Any) -> Images:
        if self.channels != "lab":
            return open_rgbd(data, field_of_view=self.field_of_view, farthest=self.farthest)
        images = super().open(data)
        if {Path(images.name(row)).parent.name.lower() for row in (0, -1)} == {"depth", "rgb"}:
            log.warning("the depth maps are taken for photographs; to use them as depth, set channels=rgbd")
        return images

    def build(self) -> CrossChannel:
        inputs = ["l", "ab"] if self.channels == "lab" else ["rgb", "hha"]
        encoder = self._channel_encoder(inputs)
        classification = self.loss == "classification"
        color = color_bins() if classification else Regression(2)
        if self.channels == "lab":
            lightness = lightness_bins() if classification else Regression(1)
            return self._method(CrossChannel, encoder, {"ab": ("l", color), "l": ("ab", lightness)})
        tasks = {"hha": ("rgb", Regression(3)), "l": ("hha", Regression(1)), "ab": ("hha", color)}
        return self._method(ColorAndDepth, encoder, tasks)


PRESETS = {
    "tiny": SplitBrainSettings(
        encoder="resnet_2stage_32px",
        image_size=32,
        batch_size=64,
        epochs=15,
        learning_rate=3e-3,
        weight_decay=0.05,
        warmup=0.05,
        crop_scale=(0.5, 1.0),
        output_size=8,
        decoder_width=48,
    ),
    "paper": SplitBrainSettings(),
}
