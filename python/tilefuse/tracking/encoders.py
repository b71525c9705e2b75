"""Resolves an encoder argument: a run, a timm model, a transformers model or a module."""

import json
import os
import re
from pathlib import Path
from typing import Any

from torch import nn

from tilefuse.evaluation.sources import fresh_copy, open_encoder
from tilefuse.utils.extras import train_extra

Encoder = nn.Module | str | os.PathLike[str]


def find_encoder(source: Encoder) -> tuple[nn.Module, int]:
    """Returns a private copy of the encoder, and the seed for its untrained baseline."""
    if not isinstance(source, nn.Module):
        source = os.path.expanduser(source)
        if _is_hub_name(source) and source.startswith("timm/"):
            source = f"hf-hub:{source}"
        elif _is_hub_name(source) or _is_transformers_folder(Path(source)):
            with train_extra():
                from tilefuse.tracking.hub import load_hub_encoder  # transformers takes seconds to import

            return load_hub_encoder(source), 0
    encoder, seed = open_encoder(source)
    return encoder, seed or 0


def untrained_copy(encoder: Any, seed: int) -> nn.Module:
    return encoder.untrained(seed) if hasattr(encoder, "untrained") else fresh_copy(encoder, seed)


def _is_hub_name(name: str) -> bool:
    """Whether `name` is OWNER/MODEL. If OWNER exists locally, it is a path, perhaps mistyped."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not os.path.exists(name.partition("/")[0])


def _is_transformers_folder(folder: Path) -> bool:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return "model_type" in config and "architecture" not in config
    except (OSError, TypeError, ValueError):  # `load_encoder` reports the problem
        return False
