"""What a run is to do: all that decides its weights, and that a resumed run may not change."""

import dataclasses
import json
import math
from dataclasses import dataclass
from typing import Any

from tilefuse.methods.presets import Settings, settings_for
from tilefuse.training.recipe import Recipe
from tilefuse.utils.checks import check_integer


@dataclass(frozen=True)
class Plan:
    method: str
    preset: str
    settings: Settings
    seed: int
    length: dict[str, Any]  # one of epochs, steps and minutes

    def record(self) -> dict[str, Any]:
        """As run.json holds it."""
        return json.loads(json.dumps(dataclasses.asdict(self), default=lambda numpy: numpy.item()))

    def recipe(self, steps_per_epoch: int) -> Recipe:
        """In a run of so many minutes, the recipe's steps are milliseconds."""
        ((unit, amount),) = self.length.items()
        steps = math.ceil(amount * {"epochs": steps_per_epoch, "steps": 1, "minutes": 60_000}[unit])
        return Recipe.from_settings(self.settings, steps)


@dataclass(frozen=True)
class Request:
    """The options as given. What is None comes from the resumed run, or else from the defaults."""

    method: str
    preset: str | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    seed: int | None = None
    epochs: int | None = None
    steps: int | None = None
    minutes: float | None = None

    def __post_init__(self) -> None:
        if len(self._length()) > 1:
            raise ValueError(f"give one of epochs, steps and minutes; got {' and '.join(self._length())}")
        if self.steps is not None:
            check_integer("steps", self.steps, least=1)
        if self.minutes is not None and not 0 < self.minutes < math.inf:
            raise ValueError(f"minutes must be positive and finite; got {self.minutes}")
        if self.seed is not None:
            check_integer("seed", self.seed, least=0)
            if self.seed >= 2**32:
                raise ValueError(f"seed must be below 2**32; got {self.seed}")

    def new_plan(self) -> Plan:
        preset = "tiny" if self.preset is None else self.preset
        return self._plan(preset, {}, 0, None)

    def resumed_plan(self, record: dict[str, Any]) -> Plan:
        """The stored plan. An option may repeat it, and not contradict it."""
        _refuse_changes({"method": self.method, "preset": self.preset or record["preset"]}, record)
        plan = self._plan(record["preset"], record["settings"], record["seed"], record["length"])
        asked = plan.record()
        _refuse_changes({"seed": asked["seed"], "length": asked["length"]}, record)
        _refuse_changes(asked["settings"], record["settings"])
        return plan

    def _plan(self, preset: str, stored: dict[str, Any], seed: int, length: dict[str, Any] | None) -> Plan:
        epochs = {} if self.epochs is None else {"epochs": self.epochs}
        settings = settings_for(self.method, preset, **stored | self.settings | epochs)
        if self.steps is not None or self.minutes is not None:
            length = self._length()
        elif length is None or self._length():
            length = {"epochs": settings.epochs}
        return Plan(self.method, preset, settings, seed if self.seed is None else self.seed, length)

    def _length(self) -> dict[str, Any]:
        epochs = self.settings.get("epochs") if self.epochs is None else self.epochs
        lengths = {"epochs": epochs, "steps": self.steps, "minutes": self.minutes}
        return {unit: amount for unit, amount in lengths.items() if amount is not None}


def _refuse_changes(asked: dict[str, Any], stored: dict[str, Any]) -> None:
    changes = [
        f"{name} {_written(stored[name])}, not {_written(value)}"
        for name, value in asked.items()
        if stored.get(name, value) != value  # a later release may have more settings
    ]
    if changes:
        raise ValueError(f"cannot resume: the run has {'; '.join(changes)}")


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"{amount} {unit}" for unit, amount in value.items())
    return str(value)
