"""Colourisation: predicting Lab's colour channels ab from its lightness L."""

from dataclasses import dataclass

from tilefuse.methods.cross_channel import CrossChannel, CrossChannelSettings
from tilefuse.methods.targets import Regression, color_bins


@dataclass(frozen=True, kw_only=True)
class ColorizationSettings(CrossChannelSettings):
    """Hyperparameters of colourisation, in addition to those of `CrossChannelSettings`.

    Zhang et al., 2016, "Colorful Image Colorization". The method is a `CrossChannel` that predicts ab from L.

    Attributes:
        rebalance: λ in the class weights 1 / (λ · frequency + (1 - λ) / K). 0 disables rebalancing.

    Example:
        >>> from tilefuse.methods import settings_for
        >>> settings = settings_for("colorization", "paper", rebalance=0)
        >>> settings.loss, settings.rebalance
        ('classification', 0.0)
    """

    image_size: int = 176
    output_size: int = 44
    rebalance: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.rebalance < 1:
            raise ValueError(f"rebalance must be from 0 to below 1; got {self.rebalance}")

    def build(self) -> CrossChannel:
        encoder = self._channel_encoder(["l"])
        target = Regression(2) if self.loss == "regression" else color_bins(True, self.rebalance)
        return self._method(CrossChannel, encoder, {"ab": ("l", target)})


PRESETS = {
    "tiny": ColorizationSettings(
        encoder="resnet_2stage_32px",
        image_size=32,
        batch_size=64,
        epochs=22,
        learning_rate=3e-3,
        weight_decay=0.05,
        warmup=0.05,
        crop_scale=(0.5, 1.0),
        output_size=8,
        decoder_width=64,
    ),
    "paper": ColorizationSettings(
        learning_rate=3.16e-5, lr_schedule="step", lr_steps=(0.43, 0.43), lr_gamma=0.316
    ),
}
