"""An encoder maps images (B, 3, H, W) to features (B, D). Ours are timm models with no classifier."""

from tilefuse.utils.extras import train_extra

with train_extra():
    from tilefuse.encoders.convnet import convnet
    from tilefuse.encoders.creation import create_channel_encoder, create_encoder, untrained_twin
    from tilefuse.encoders.folders import save_encoder
    from tilefuse.encoders.sources import load_encoder

__all__ = [
    "convnet",
    "create_channel_encoder",
    "create_encoder",
    "load_encoder",
    "save_encoder",
    "untrained_twin",
]
