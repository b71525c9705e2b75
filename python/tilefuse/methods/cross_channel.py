"""Cross-channel prediction, the basis of colourisation and of split-brain autoencoders."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

from tilefuse.encoders.channels import LAB_UNIT, lab_channels
from tilefuse.methods.base import Batch
from tilefuse.methods.common import augment_batch, with_sync_batch_norm
from tilefuse.methods.decoder import decoder, feature_map_size
from tilefuse.methods.pretext import Pretext
from tilefuse.methods.settings import Settings
from tilefuse.methods.targets import Bins, Regression
from tilefuse.pictures.channels import lab_figure
from tilefuse.pictures.grid import center_crops, eval_no_grad
from tilefuse.views import View

Tasks = Mapping[str, tuple[str, Bins | Regression]]

# Converts from a branch's scale back to Lab units or HHA levels.
UNITS = {"l": LAB_UNIT, "ab": LAB_UNIT, "hha": 127.5}


class CrossChannel(Pretext):
    """Predicts some of an image's channels from the others.

    Zhang et al., 2016, "Colorful Image Colorization"; Zhang et al., 2017, "Split-Brain Autoencoders:
    Unsupervised Learning by Cross-Channel Prediction".

    Args:
        encoder: An encoder from `create_channel_encoder`.
        view: The augmentation.
        tasks: Maps the name of the channels to predict to (the branch that predicts them, the loss).
        output_size: The side of the predictions. The true channels are average-pooled to it.
        decoder_width: The number of channels in each decoder.

    Example:
        >>> import torch
        >>> from tilefuse.methods import settings_for
        >>> method = settings_for("split-brain", "tiny").build()
        >>> pixels = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
        >>> method(*method.views((pixels,), torch.Generator())).shape
        torch.Size([])
        >>> sorted(method.metrics())
        ['ab_error', 'l_error']
    """

    def __init__(
        self,
        encoder: Any,
        view: View,
        tasks: Tasks,
        *,
        output_size: int,
        decoder_width: int,
    ) -> None:
        super().__init__()
        if output_size > view.size:
            raise ValueError(f"output_size must be at most image_size, {view.size}; got {output_size}")
        self.encoder, self.view, self.output_size = encoder, view, output_size
        self.sources = {name: branch for name, (branch, _) in tasks.items()}
        self.targets: Any = nn.ModuleDict({name: target for name, (_, target) in tasks.items()})
        side, self.decoders = feature_map_size(encoder), nn.ModuleDict()
        for name, (branch, target) in tasks.items():
            width = encoder.branches[branch].num_features
            self.decoders[name] = decoder(width, side, decoder_width, target.outputs, output_size)

    def views(self, batch: Batch, generator: torch.Generator) -> Batch:
        return (augment_batch(self.view, batch, generator),)

    def channels(self, *views: Tensor) -> dict[str, Tensor]:
        """Splits the views into named channels (B, C, H, W), scaled like the branches' inputs."""
        return lab_channels(views[0])

    def truth(self, channels: dict[str, Tensor], name: str) -> tuple[Tensor, Tensor]:
        """Returns the target (B, C, h, w), and the valid fraction of each of its pixels (B, h, w)."""
        truth = F.adaptive_avg_pool2d(channels[name], self.output_size)
        return truth, torch.ones_like(truth[:, 0])

    def outputs(self, channels: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns each task's decoder output, (B, outputs, h, w)."""
        maps = {name: net.forward_features(channels[name]) for name, net in self.encoder.branches.items()}
        return {name: self.decoders[name](maps[x]).to(channels[x].dtype) for name, x in self.sources.items()}

    def forward(self, *views: Tensor) -> Tensor:
        channels, losses = self.channels(*views), []
        predictions = self.outputs(channels)
        with torch.autocast(views[0].device.type, enabled=False):  # bfloat16 would pick wrong bins
            for name, outputs in predictions.items():
                target, (truth, valid) = self.targets[name], self.truth(channels, name)
                weights = valid / valid.sum().clamp(min=1)
                losses.append((target(outputs, truth) * weights).sum())
                squared_errors = (target.estimate(outputs.detach()) - truth).square().mean(1)
                self.figures[f"{name}_error"] = UNITS[name] * (squared_errors * weights).sum().sqrt()
        return torch.stack(losses).sum()

    def pictures(self, batch: Batch, generator: torch.Generator) -> dict[str, Figure]:
        channels = self.channels(center_crops(batch, self.encoder))
        return {"predictions": lab_figure(channels, self._predicted_channels(channels))}

    def _predicted_channels(self, channels: dict[str, Tensor]) -> dict[str, Tensor]:
        """The predicted channels for display, upsampled to the view's size."""
        with eval_no_grad(self):
            outputs = self.outputs(channels)
        estimates = {name: self.targets[name].estimate(x, vivid=True) for name, x in outputs.items()}
        return {name: F.interpolate(x, self.view.size, mode="bilinear") for name, x in estimates.items()}


@dataclass(frozen=True, kw_only=True)
class CrossChannelSettings(Settings):
    """Hyperparameters that colourisation and split-brain have in common, in addition to those of `Settings`.

    Attributes:
        crop_scale: The range of a crop's area, as a fraction of the image's.
        loss: "classification" over quantised values, or "regression".
        output_size: The side of the predictions, in pixels. The true channels are average-pooled to it.
        decoder_width: The number of channels in each decoder.
    """

    encoder: str = "resnet50"
    batch_size: int = 40
    epochs: int = 16
    learning_rate: float = 3e-5
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 1e-3
    warmup: float = 0.0
    crop_scale: tuple[float, float] = (0.4, 0.6)
    loss: str = "classification"
    output_size: int
    decoder_width: int = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_fraction_range("crop_scale")
        self._check_choice(("classification", "regression"), "loss")
        self._check_at_least(2, "batch_size")
        self._check_at_least(1, "output_size", "decoder_width")

    def _method(self, kind: type[CrossChannel], encoder: Any, tasks: Tasks) -> CrossChannel:
        view = View(self.image_size, scale=self.crop_scale)
        method = kind(encoder, view, tasks, output_size=self.output_size, decoder_width=self.decoder_width)
        return with_sync_batch_norm(method)
