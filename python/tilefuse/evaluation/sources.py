"""Loads the encoder to evaluate, and its baseline: a run's starting weights, or untrained ones."""

import copy
import os
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from tilefuse.encoders import load_encoder, untrained_twin
from tilefuse.encoders.folders import is_timm_model
from tilefuse.encoders.hub import HubEncoder
from tilefuse.encoders.inference import accept_size
from tilefuse.encoders.sources import Source, run_record
from tilefuse.training.folder import START
from tilefuse.utils.private_apis import reset_parameters

PathLike = str | os.PathLike[str]


def open_encoders(
    source: Source, baseline: bool | nn.Module, seed: int, device: torch.device, size: int | None = None
) -> dict[str, Any]:
    """Private copies in float32, by name: "trained" and, unless `baseline` is False, one more.

    That is "start" for a run that began from trained weights, and otherwise "untrained".
    """
    encoders = {"trained": load_encoder(source)}
    if isinstance(baseline, nn.Module):
        encoders["untrained"] = load_encoder(baseline)
    elif baseline:
        record = run_record(source) or {}
        if record.get("settings", {}).get("init"):
            encoders["start"] = load_encoder(Path(cast(PathLike, source), START))
        else:
            encoders["untrained"] = fresh_copy(encoders["trained"].float(), record.get("seed", seed))
    for model in encoders.values():
        accept_size(model, size)
    return {name: model.to(device, torch.float32) for name, model in encoders.items()}


@torch.no_grad()
def fresh_copy(encoder: nn.Module, seed: int) -> nn.Module:
    """A re-initialised copy: by the model's library if it is unmodified, or else by `reset_parameters`."""
    if isinstance(encoder, HubEncoder):
        return encoder.untrained(seed)
    if is_timm_model(encoder):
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
