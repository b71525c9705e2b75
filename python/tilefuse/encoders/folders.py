"""Encoders on disk, in timm's own format."""

import copy
import os
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError


def save_encoder(model: Any, folder: str | os.PathLike[str]) -> None:
    """Writes the two files that `timm.create_model("local-dir:FOLDER", pretrained=True)` reads."""
    plain = copy.deepcopy(model).to("cpu", memory_format=torch.contiguous_format)  # safetensors needs it
    timm.models.save_for_hf(plain, os.path.expanduser(folder), safe_serialization=True)


def load_encoder(source: str | os.PathLike[str]) -> Any:
    """The encoder in a run or a `save_encoder` folder, or timm's pretrained one by name, in eval mode."""
    name = os.path.expanduser(source)
    folders = [x for x in (Path(name) / "encoder", Path(name)) if (x / "config.json").is_file()]
    if not folders and Path(name).exists():
        raise ValueError(f"{name} holds no encoder: it has neither encoder/config.json nor config.json")
    if not folders and not name.startswith("hf-hub:") and not timm.is_model(name):
        raise ValueError(f"{name} is neither a folder nor the name of a timm model")
    try:
        with torch.random.fork_rng(devices=[]):  # the weights that it draws are overwritten
            model = timm.create_model(
                f"local-dir:{folders[0]}" if folders else name, pretrained=True, num_classes=0
            )
    except (KeyError, OSError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
        raise ValueError(f"cannot load the encoder {name}: {' '.join(str(error).split())}") from error
    return model.to(memory_format=torch.channels_last).eval()
