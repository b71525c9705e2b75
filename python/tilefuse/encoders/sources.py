"""Loads an encoder from any source: a run, a folder, a timm or transformers name, or a module."""

import contextlib
import copy
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from torch import nn

from tilefuse.encoders.folders import CLASS_KEY, is_timm_model
from tilefuse.encoders.hub import is_transformers_model, load_hub_encoder, wrap_transformers_model
from tilefuse.utils.private_apis import unwrapped

Source = nn.Module | str | os.PathLike[str]


def load_encoder(source: Source) -> Any:
    """Loads an encoder, in eval mode and with no classifier. A model's remote code is never run.

    Args:
        source: One of:

            - a run folder, finished or not, or a folder written by `save_encoder`;
            - a pretrained timm model's name, such as "resnet18.a1_in1k", with or without "timm/";
            - a transformers vision model's name, such as "facebook/dinov2-small", or its folder;
            - a module, which is copied as it is. A timm model keeps its classifier unless `num_classes` is 0.

    Returns:
        A model that maps normalised images (B, 3, H, W) to features (B, D).

    Raises:
        ValueError: If `source` is none of those, or its files are damaged.

    Example:
        >>> import torch
        >>> from tilefuse.encoders import create_encoder, load_encoder, save_encoder
        >>> save_encoder(create_encoder("resnet_32px", 32), "encoder")
        >>> load_encoder("encoder")(torch.randn(2, 3, 32, 32)).shape
        torch.Size([2, 384])
    """
    if isinstance(source, nn.Module):
        return as_encoder(copy.deepcopy(unwrapped(source))).eval()
    name = os.path.expanduser(source)
    if not name:
        raise ValueError("the encoder's name is empty")
    with torch.random.fork_rng(devices=[]):  # initialisation must not advance the caller's RNG
        model = _load_folder(Path(name)) if os.path.exists(name) else _load_name(name)
    return (model.to(memory_format=torch.channels_last) if is_timm_model(model) else model).eval()


def as_encoder(module: nn.Module) -> Any:
    """A transformers model gets timm's interface. Other modules are returned as they are."""
    return wrap_transformers_model(module) if is_transformers_model(module) else module


def run_record(source: Source) -> dict[str, Any] | None:
    """The run.json of a source that is a run's folder."""
    if isinstance(source, nn.Module) or not (file := Path(source, "run.json").expanduser()).is_file():
        return None
    try:
        record = json.loads(file.read_bytes())
        return record | {"seed": int(record["seed"])}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is damaged: it gives no seed") from error


def _load_folder(path: Path) -> Any:
    folder = next((x for x in (path / "encoder", path) if (x / "config.json").is_file()), None)
    if folder is None and (record := run_record(path)):
        # Earlier releases exported at the end alone, and only the training layer can read their checkpoints.
        from tilefuse.training.export import encoder_in_checkpoint

        return encoder_in_checkpoint(path, record)
    if folder is None:
        raise ValueError(f"{path} holds no encoder: it has neither encoder/config.json nor config.json")
    with _load_errors(path):
        config = json.loads((folder / "config.json").read_bytes())
        if CLASS_KEY in config:
            raise ValueError(
                "it is not a timm model. Build it with your own code, and pass that and its "
                "model.safetensors to safetensors.torch.load_model"
            )
        if "model_type" in config and "architecture" not in config:
            return load_hub_encoder(str(folder))
        return timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0)


def _load_name(name: str) -> Any:
    # OWNER/MODEL is a mistyped path if OWNER exists here.
    on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not os.path.exists(name.partition("/")[0])
    if not on_hub and not name.startswith("hf-hub:") and not timm.is_model(name):
        raise ValueError(f"{name} is neither a folder nor the name of a timm or transformers model")
    with _load_errors(name):
        if on_hub and not name.startswith("timm/"):
            return load_hub_encoder(name)
        return timm.create_model(f"hf-hub:{name}" if on_hub else name, pretrained=True, num_classes=0)


@contextlib.contextmanager
def _load_errors(source: object) -> Iterator[None]:
    try:
        yield
    except (ImportError, KeyError, OSError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
        raise ValueError(f"cannot load the encoder {source}: {' '.join(str(error).split())}") from error
