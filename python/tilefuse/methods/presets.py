"""The methods and their presets, by name."""

from collections.abc import Mapping
from typing import Any

from tilefuse.methods import (
    colorization,
    context,
    dino,
    dinov2,
    distill,
    inpainting,
    jigsaw,
    mae,
    moco,
    rotation,
    simclr,
    split_brain,
    video_color,
)
from tilefuse.methods.defaults import with_overrides
from tilefuse.methods.settings import Settings

__all__ = ["METHODS", "Settings", "settings_for"]

METHODS: dict[str, Mapping[str, Settings]] = {
    "simclr": simclr.PRESETS,
    "moco": moco.PRESETS,
    "mae": mae.PRESETS,
    "dino": dino.PRESETS,
    "dinov2": dinov2.PRESETS,
    "distill": distill.PRESETS,
    "video-color": video_color.PRESETS,
    "context": context.PRESETS,
    "jigsaw": jigsaw.PRESETS,
    "rotation": rotation.PRESETS,
    "colorization": colorization.PRESETS,
    "split-brain": split_brain.PRESETS,
    "inpainting": inpainting.PRESETS,
}
"""Each method's presets: `METHODS[method][preset]` is a `Settings`."""


def settings_for(method: str, preset: str = "tiny", /, **overrides: Any) -> Settings:
    """Returns one of a method's presets, with some settings overridden.

    Args:
        method: A key of `METHODS`, such as "simclr".
        preset: "tiny", which trains in minutes on a CPU; "base", for one GPU at 224 pixels; or "paper", the
            published hyperparameters.
        **overrides: Fields of the method's `Settings` subclass. With `init`, and in "base", other settings
            follow them. Those that follow the data are set when a run begins.

    Raises:
        ValueError: If the method, the preset or a setting is unknown, or a value is invalid.

    Example:
        >>> from tilefuse.methods import settings_for
        >>> settings = settings_for("simclr", "tiny", temperature=0.2)
        >>> settings.encoder, settings.temperature
        ('resnet_32px', 0.2)
        >>> type(settings.build()).__name__
        'SimCLR'
    """
    if method not in METHODS:
        raise ValueError(f"there is no method {method!r}; the methods are {', '.join(METHODS)}")
    if preset not in METHODS[method]:
        raise ValueError(f"{method} has no preset {preset!r}; its presets are {', '.join(METHODS[method])}")
    return with_overrides(METHODS[method][preset], method, overrides, scales=preset == "base")
