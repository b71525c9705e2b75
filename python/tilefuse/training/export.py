"""Writes a finished run's encoder, and the method's pictures."""

from pathlib import Path

import torch

from tilefuse.encoders import save_encoder
from tilefuse.methods.base import Batch, Method
from tilefuse.utils.files import staged

PICTURED_IMAGES = 64


@torch.no_grad()
def export(method: Method, batch: Batch, generator: torch.Generator, folder: Path) -> list[str]:
    """Returns the pictures' file names. The encoder is saved first, in case drawing fails."""
    method.eval()
    with staged(folder) as stage:
        save_encoder(method.trained_encoder(), stage / "encoder")
    figures = {f"{name}.png": figure for name, figure in method.pictures(batch, generator).items()}
    with staged(folder) as stage:
        (stage / "pictures").mkdir()
        for name, figure in figures.items():
            figure.savefig(stage / "pictures" / name)
    return sorted(figures)
