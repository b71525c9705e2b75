"""Saving and loading encoders, in timm's format."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from tilefuse.utils.tensor_files import cpu_copy

_CLASS_KEY = "tilefuse_class"  # in the config.json of a model that is not timm's


def save_encoder(model: Any, folder: str | os.PathLike[str]) -> None:
    """Writes `config.json` and `model.safetensors` to `folder`.

    `load_encoder(folder)` reads them, and so does `timm.create_model("local-dir:FOLDER", pretrained=True)`.
    A model that is not timm's is saved as its state_dict, for `safetensors.torch.load_model`.

    Example:
        >>> import os
        >>> from tilefuse.encoders import create_encoder, save_encoder
        >>> save_encoder(create_encoder("resnet_32px", 32), "encoder")
        >>> sorted(os.listdir("encoder"))
        ['config.json', 'model.safetensors']
    """
    folder = Path(os.path.expanduser(folder))
    if not hasattr(model, "pretrained_cfg"):
        folder.mkdir(parents=True, exist_ok=True)
        save_file({name: cpu_copy(x) for name, x in model.state_dict().items()}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps({_CLASS_KEY: type(model).__name__}) + "\n")
        return
    plain = copy.deepcopy(model).to("cpu", memory_format=torch.contiguous_format)  # safetensors needs it
    timm.models.save_for_hf(plain, str(folder), safe_serialization=True)


def load_encoder(source: str | os.PathLike[str]) -> Any:
    """Loads an encoder, in eval mode and with no classifier.

    Args:
        source: A run folder, a folder written by `save_encoder`, or the name of a pretrained timm model,
            which timm downloads. "hf-hub:" names work too.

    Returns:
        A model that maps normalised images (B, 3, H, W) to features (B, num_features).

    Raises:
        ValueError: If `source` is none of those, or its files are damaged.

    Example:
        >>> import torch
        >>> from tilefuse.encoders import create_encoder, load_encoder, save_encoder
        >>> save_encoder(create_encoder("resnet_32px", 32), "encoder")
        >>> load_encoder("encoder")(torch.randn(2, 3, 32, 32)).shape
        torch.Size([2, 384])
    """
    name = os.path.expanduser(source)
    folders = [x for x in (Path(name) / "encoder", Path(name)) if (x / "config.json").is_file()]
    if not folders and Path(name).exists():
        raise ValueError(f"{name} holds no encoder: it has neither encoder/config.json nor config.json")
    if not folders and not name.startswith("hf-hub:") and not timm.is_model(name):
        raise ValueError(f"{name} is neither a folder nor the name of a timm model")
    try:
        if folders and _CLASS_KEY in json.loads((folders[0] / "config.json").read_bytes()):
            raise ValueError(
                "it is not a timm model. Build it with your own code, and pass that and its "
                "model.safetensors to safetensors.torch.load_model"
            )
        with torch.random.fork_rng(devices=[]):  # initialisation must not advance the caller's RNG
            model = timm.create_model(
                f"local-dir:{folders[0]}" if folders else name, pretrained=True, num_classes=0
            )
    except (KeyError, OSError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
        raise ValueError(f"cannot load the encoder {name}: {' '.join(str(error).split())}") from error
    return model.to(memory_format=torch.channels_last).eval()
