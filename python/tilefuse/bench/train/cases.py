"""The methods and sizes that are timed."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilefuse.methods import Settings, settings_for
from tilefuse.utils.checks import check_choice

GIB = 2**30
BUSY_TARGET = 0.9


@dataclass(frozen=True)
class Case:
    name: str
    method: str
    preset: str
    overrides: Mapping[str, Any]
    target: float | None = None  # our speed over lightly's, on an H100 with 16 cores
    memory: int | None = None  # if set, the largest batch that fits in so many bytes is searched for

    @property
    def settings(self) -> Settings:
        return settings_for(self.method, self.preset, **self.overrides)

    def with_batch_size(self, batch_size: int) -> "Case":
        return dataclasses.replace(self, overrides={**self.overrides, "batch_size": batch_size})


_DINO = {"freeze_prototypes": 0.0}  # only a run's start is timed, and it should cost what the rest does
_SMALL_DINO = _DINO | {"encoder": "resnet18", "image_size": 96, "local_size": 48}
CASES = {
    "cpu": [
        Case("simclr", "simclr", "tiny", {"batch_size": 64}),
        Case("dino", "dino", "tiny", _DINO | {"batch_size": 32}),
        Case("mae", "mae", "tiny", {}),
        Case("prototypes", "dino", "tiny", _DINO | {"batch_size": 32, "prototypes": 65536}, memory=GIB),
    ],
    "cuda": [
        Case("simclr", "simclr", "paper", {"batch_size": 256}, target=3),
        Case("dino", "dino", "paper", _DINO | {"batch_size": 128}, target=3),
        Case("mae", "mae", "paper", {"encoder": "vit_base_patch16_224", "batch_size": 256}, target=2),
        Case("prototypes", "dino", "paper", _SMALL_DINO | {"batch_size": 256}, memory=8 * GIB),
    ],
}
QUICK_CPU_BATCH = 8


def select_cases(device_type: str, only: Sequence[str] = (), quick: bool = False) -> list[Case]:
    """The cases named in `only`, or all. Quick cases have no target, and on a CPU a small batch."""
    for name in only:
        check_choice("a case", name, [case.name for case in CASES[device_type]])
    cases = [case for case in CASES[device_type] if not only or case.name in only]
    if quick:
        cases = [dataclasses.replace(case, target=None) for case in cases]
    if quick and device_type == "cpu":
        cases = [case.with_batch_size(QUICK_CPU_BATCH) for case in cases]
    return cases
