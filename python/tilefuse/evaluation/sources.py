"""Loads the encoder to evaluate, and builds its untrained baseline."""

import copy
import json
import os
from pathlib import Path

import torch
from torch import nn

from tilefuse.encoders import load_encoder, untrained_twin
from tilefuse.utils.private_apis import reset_parameters

PathLike = str | os.PathLike[str]


def open_encoder(source: nn.Module | PathLike) -> tuple[nn.Module, int | None]:
    """Returns a private copy of the encoder, and the run's seed if `source` is a run folder."""
    if isinstance(source, nn.Module):
        return copy.deepcopy(source), None
    source = os.path.expanduser(source)
    description = Path(source, "run.json")
    if not description.is_file():
        return load_encoder(source), None
    if not Path(source, "encoder").is_dir():
        raise ValueError(f"the run {source} has no encoder yet; finish it with train --resume")
    try:
        seed = int(json.loads(description.read_bytes())["seed"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{description} is damaged: it gives no seed") from error
    return load_encoder(Path(source, "encoder")), seed


def open_encoders(
    source: nn.Module | PathLike, untrained: bool | nn.Module, seed: int, device: torch.device
) -> dict[str, nn.Module]:
    """The encoders by name, in float32: "trained", and "untrained" unless that argument is False."""
    encoder, run_seed = open_encoder(source)
    encoders = {"trained": encoder}
    if isinstance(untrained, nn.Module):
        encoders["untrained"] = copy.deepcopy(untrained)
    elif untrained:
        encoders["untrained"] = fresh_copy(encoder.float(), seed if run_seed is None else run_seed)
    return {name: model.to(device, torch.float32) for name, model in encoders.items()}


@torch.no_grad()
def fresh_copy(encoder: nn.Module, seed: int) -> nn.Module:
    """A re-initialised copy: by timm for an unmodified timm model, and otherwise by `reset_parameters`."""
    if "architecture" in getattr(encoder, "pretrained_cfg", {}):
        fresh = untrained_twin(encoder, seed)
        if repr(fresh) == repr(encoder):
            return fresh
    fresh = copy.deepcopy(encoder).cpu()
    for parameter in fresh.parameters():
        parameter.fill_(torch.nan)  # reveals the parameters that no layer resets
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for layer in fresh.modules():
            reset_parameters(layer)
    for name, parameter in fresh.named_parameters():
        if parameter.isnan().any():
            raise ValueError(
                f"no reset_parameters draws the encoder's {name}; pass untrained=MODULE or False"
            )
    return fresh
