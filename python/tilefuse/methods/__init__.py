"""Training methods, one a file: each wraps an encoder in its heads, and defines its views and its loss."""

from tilefuse.methods.base import Method
from tilefuse.methods.chainzrule import DREG
from tilefuse.methods.mae import MAE
from tilefuse.methods.simclr import SimCLR
from tilefuse.methods.video_color import VideoColor

__all__ = ["DREG", "MAE", "Method", "SimCLR", "VideoColor"]
