"""Writes a finished run's encoder, and the method's pictures."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from tilefuse.encoders import save_encoder
from tilefuse.methods.base import Batch, Method
from tilefuse.utils.files import staged
from tilefuse.utils.tensor_files import cpu_copy

PICTURED_IMAGES = 64


@torch.no_grad()
def export(method: Method, batch: Batch, generator: torch.Generator, folder: Path) -> list[str]:
    """Returns the pictures' file names. The encoder is saved first, in case drawing fails."""
    method.eval()
    encoder = method.trained_encoder()
    with staged(folder) as stage:
        (save_encoder if hasattr(encoder, "pretrained_cfg") else _save_state_dict)(encoder, stage / "encoder")
    figures = {f"{name}.png": figure for name, figure in method.pictures(batch, generator).items()}
    with staged(folder) as stage:
        (stage / "pictures").mkdir()
        for name, figure in figures.items():
            figure.savefig(stage / "pictures" / name)
    return sorted(figures)


def _save_state_dict(encoder: nn.Module, folder: Path) -> None:
    """For an encoder that is not timm's. Only the user's code can rebuild it."""
    folder.mkdir()
    save_file({name: cpu_copy(x) for name, x in encoder.state_dict().items()}, folder / "model.safetensors")
    config = {"tilefuse_format": 1, "class": f"{type(encoder).__module__}.{type(encoder).__qualname__}"}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
