"""Encoders are timm models with no classifier: `model(images)` is (B, model.num_features)."""

from tilefuse.utils.extras import train_extra

with train_extra():
    from tilefuse.encoders.convnet import convnet
    from tilefuse.encoders.creation import create_channel_encoder, create_encoder, untrained_twin
    from tilefuse.encoders.folders import load_encoder, save_encoder

__all__ = [
    "convnet",
    "create_channel_encoder",
    "create_encoder",
    "load_encoder",
    "save_encoder",
    "untrained_twin",
]
