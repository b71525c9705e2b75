"""Training methods, one per file. Each adds its heads to an encoder, and defines its views and its loss."""

from tilefuse.utils.extras import train_extra

with train_extra():
    from tilefuse.methods.base import Method
    from tilefuse.methods.chainzrule import DREG
    from tilefuse.methods.dino import DINO
    from tilefuse.methods.dinov2 import DINOv2
    from tilefuse.methods.distill import Distillation
    from tilefuse.methods.mae import MAE
    from tilefuse.methods.moco import MoCo
    from tilefuse.methods.presets import METHODS, Settings, settings_for
    from tilefuse.methods.simclr import SimCLR
    from tilefuse.methods.video_color import VideoColor

__all__ = [
    "DINO",
    "DREG",
    "MAE",
    "METHODS",
    "DINOv2",
    "Distillation",
    "Method",
    "MoCo",
    "Settings",
    "SimCLR",
    "VideoColor",
    "settings_for",
]
