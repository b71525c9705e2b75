"""Everything that decides a run's weights. run.json stores it, and a resumed run may not change it."""

import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from tilefuse.methods.base import Method
from tilefuse.methods.defaults import for_data, with_overrides
from tilefuse.methods.presets import METHODS, settings_for
from tilefuse.methods.settings import Settings, replace_settings, stored_settings
from tilefuse.utils.checks import check_integer

CUSTOM = "custom"  # the preset of a user's own Settings or Method


@dataclass(frozen=True)
class RunConfig:
    method: str
    preset: str
    settings: Settings
    seed: int
    length: dict[str, Any]  # one entry: epochs, steps or minutes
    given: frozenset[str] = frozenset()  # the settings that the user or a stored run gave

    def record(self) -> dict[str, Any]:
        """As run.json holds it."""
        values = {name: x for name, x in dataclasses.asdict(self).items() if name != "given"}
        return json.loads(json.dumps(values, default=_json_value))

    def for_data(self, count: int) -> "RunConfig":
        """With the values that a `base` preset takes from the number of images."""
        if self.preset != "base":
            return self
        settings = for_data(METHODS[self.method][self.preset], self.settings, self.given, count)
        length = {"epochs": settings.epochs} if "epochs" in self.length else self.length
        return dataclasses.replace(self, settings=settings, length=length)

    def max_steps(self, steps_per_epoch: int) -> int | None:
        """None for a run of so many minutes."""
        if "epochs" in self.length:
            return self.length["epochs"] * steps_per_epoch
        return self.length.get("steps")


def check_length(epochs: int | None, steps: int | None, minutes: float | None) -> dict[str, Any]:
    """Returns the one that is given, by name, or an empty dict."""
    amounts = {"epochs": epochs, "steps": steps, "minutes": minutes}
    length = {unit: amount for unit, amount in amounts.items() if amount is not None}
    if len(length) > 1:
        raise ValueError(f"give one of epochs, steps and minutes; got {' and '.join(length)}")
    if steps is not None:
        check_integer("steps", steps, least=1)
    if minutes is not None and not 0 < minutes < math.inf:
        raise ValueError(f"minutes must be positive and finite; got {minutes}")
    return length


def check_seed(seed: int) -> None:
    check_integer("seed", seed, least=0)
    if seed >= 2**32:
        raise ValueError(f"seed must be below 2**32; got {seed}")


def resolve_config(
    method: str | Settings | Method,
    preset: str | None,
    overrides: Mapping[str, Any],
    length: dict[str, Any],
    seed: int | None,
    stored: dict[str, Any] | None,
) -> RunConfig:
    """What is not given comes from `stored`, the run.json of a run to resume, or else from the defaults."""
    custom = isinstance(method, Settings | nn.Module)
    name = type(method).__name__ if custom else str(method)
    if custom and preset is not None:
        raise ValueError(f"a preset goes with a method's name, and not with a {name}; got {preset!r}")
    if stored:
        _refuse_changes({"method": name, "preset": preset or stored["preset"]}, stored)
        preset, length = stored["preset"], length or stored["length"]
        seed = stored["seed"] if seed is None else seed
        kind = (
            type(method) if isinstance(method, Settings) else Settings if custom else type(settings_for(name))
        )
        before = stored_settings(kind, stored["settings"])
        # A Settings object gives every value itself, but for those that the run's release lacked.
        given = stored["settings"] if isinstance(method, Settings) else ()
        overrides = {key: x for key, x in before.items() if key not in given} | dict(overrides)
    if preset is None:
        preset = CUSTOM if custom else "tiny"
    if isinstance(method, Settings):
        settings = with_overrides(method, name, overrides, scales=False)
    elif isinstance(method, nn.Module):
        if overrides.get("init") is not None:
            raise ValueError(
                f"a {name} has its weights already, so it takes no init: use load_encoder to make it"
            )
        settings = replace_settings(_default_settings(method), name, overrides)
    else:
        settings = settings_for(method, preset, **overrides)
    if not length or "epochs" in length:
        length = {"epochs": settings.epochs}
    config = RunConfig(name, preset, settings, seed or 0, length, frozenset(overrides))
    if stored:
        asked = config.record()
        _refuse_changes({"seed": asked["seed"]}, stored)
        if "result" in stored:  # a finished run may be extended
            del asked["settings"]["epochs"]
        else:
            _refuse_changes({"length": asked["length"]}, stored)
        _refuse_changes(asked["settings"], json.loads(json.dumps(before, default=_json_value)))
    return config


def extension_start(config: RunConfig, max_steps: int | None, stored: dict[str, Any]) -> float:
    """The fraction of its new length that a finished run has done already."""
    result = stored["result"]
    done = result["steps"] / max_steps if max_steps else result["seconds"] / (60 * config.length["minutes"])
    if done >= 1:
        raise ValueError(
            f"cannot resume: the run has {_format(stored['length'])}, not {_format(config.length)}; "
            "only a greater length extends it"
        )
    return done


def build_method(method: str | Settings | Method, config: RunConfig, start: Path | None = None) -> Method:
    """The method before training, or the user's own instance as it is. `start` stands in for `init`."""
    torch.default_generator.manual_seed(config.seed)
    if isinstance(method, nn.Module):
        return method
    return (dataclasses.replace(config.settings, init=str(start)) if start else config.settings).build()


def _default_settings(method: Method) -> Settings:
    try:
        encoder = type(method.trained_encoder()).__name__
    except AttributeError as error:
        raise ValueError(
            f"{type(method).__name__} has no network to export ({error}): give it an `encoder`, "
            "or override `trained_encoder`"
        ) from error
    return Settings(
        encoder=encoder, batch_size=64, epochs=10, learning_rate=1e-3, weight_decay=0.05, warmup=0.05
    )


def _json_value(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        return value.tolist()
    if isinstance(value, nn.Module):  # an init or a teacher
        return f"<{type(value).__name__}>"
    raise ValueError(f"run.json stores the settings, so each must be a JSON value; got {value!r}")


def _refuse_changes(asked: dict[str, Any], stored: dict[str, Any]) -> None:
    changes = [
        f"{name} {_format(stored[name])}, not {_format(value)}"
        for name, value in asked.items()
        if stored.get(name, value) != value
    ]
    if changes:
        raise ValueError(f"cannot resume: the run has {'; '.join(changes)}")


def _format(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"{amount} {unit}" for unit, amount in value.items())
    return str(value)
