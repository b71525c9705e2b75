"""Writes an encoder's folder, in the format of the library that the model belongs to."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import save_file
from torch import Tensor

from tilefuse.encoders.hub import HubEncoder
from tilefuse.utils.private_apis import unwrapped
from tilefuse.utils.tensor_files import cpu_copy, writing_tensors

CLASS_KEY = "tilefuse_class"  # in the config.json of a model that is neither timm's nor transformers'


def is_timm_model(model: Any) -> bool:
    return "architecture" in getattr(model, "pretrained_cfg", {})


def is_loadable(folder: Path) -> bool:
    """Whether `folder` has a model that a library can build, not just a state_dict."""
    config = folder / "config.json"
    return (
        (folder / "model.safetensors").is_file() and config.is_file() and CLASS_KEY not in config.read_text()
    )


def save_encoder(model: Any, folder: str | os.PathLike[str]) -> None:
    """Writes `config.json` and `model.safetensors` to `folder`.

    `load_encoder(folder)` reads them, and so do `timm.create_model("local-dir:FOLDER", pretrained=True)` and
    transformers' `AutoModel`. A transformers model keeps its own format, which timm does not read. Any other
    module is saved as its state_dict, for `safetensors.torch.load_model`.

    Example:
        >>> import os
        >>> from tilefuse.encoders import create_encoder, save_encoder
        >>> save_encoder(create_encoder("resnet_32px", 32), "encoder")
        >>> sorted(os.listdir("encoder"))
        ['config.json', 'model.safetensors']
    """
    with writing_tensors(path := Path(os.path.expanduser(folder))):
        write_model(unwrapped(model), path)


def write_model(model: Any, folder: Path, **config: Any) -> None:
    """`config` adds keys to a timm model's config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(model, HubEncoder):
        model.save(folder)
    elif is_timm_model(model):
        plain = copy.deepcopy(model).to("cpu", memory_format=torch.contiguous_format)  # safetensors needs it
        timm.models.save_for_hf(plain, str(folder), config, safe_serialization=True)
        config = json.loads((folder / "config.json").read_bytes())
        # transformers passes num_classes to timm itself, and fails if it is given twice.
        config.get("model_args", {}).pop("num_classes", None)
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    else:
        write_state_dict(type(model).__name__, model.state_dict(), folder)


def write_state_dict(class_name: str, weights: dict[str, Tensor], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with writing_tensors(folder):
        save_file({name: cpu_copy(x) for name, x in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({CLASS_KEY: class_name}) + "\n")
