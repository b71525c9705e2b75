"""The file in which `tilefuse tune` stores the fastest choices, for one GPU and one set of library versions.

It is JSON: `format`, `made_for` (the GPU's name and the versions), `winners` and their `sha256`. `winners`
maps a `lookup_key`, such as "design nt_xent half", to a list of [sizes, the fastest choice].
"""

import functools
import hashlib
import json
import math
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import tilefuse

FORMAT = 1


class Winners:
    """The fastest choice for each lookup key and each set of timed sizes."""

    def __init__(self, entries: dict[str, list[Any]] | None = None) -> None:
        self.entries = entries or {}
        self.cache: dict[Any, Any] = {}  # results derived from the entries

    def record(self, lookup_key: str, sizes: Sequence[int], choice: Any) -> None:
        others = [entry for entry in self.entries.get(lookup_key, []) if entry[0] != list(sizes)]
        self.entries[lookup_key] = [*others, [list(sizes), choice]]
        self.cache.clear()

    def update(self, other: "Winners") -> None:
        for lookup_key, entries in other.entries.items():
            for sizes, choice in entries:
                self.record(lookup_key, sizes, choice)

    def nearest(
        self, lookup_key: str, sizes: tuple[int, ...], max_ratio: float = 2
    ) -> tuple[list[int], Any] | None:
        """The entry whose sizes are nearest, if each is within a factor of `max_ratio`."""
        if lookup_key not in self.entries:
            return None
        if (lookup_key, sizes) in self.cache:
            return self.cache[lookup_key, sizes]
        ratios = [(_ratios(entry[0], sizes), entry) for entry in self.entries[lookup_key]]
        near = [(math.prod(x), entry) for x, entry in ratios if max(x, default=1) <= max_ratio]
        return self.remember((lookup_key, sizes), min(near, key=lambda x: x[0])[1] if near else None)

    def remember(self, key: Any, value: Any) -> Any:
        if len(self.cache) > 4096:  # bounds the memory if sizes never repeat
            self.cache.clear()
        self.cache[key] = value
        return value


def _ratios(first: Sequence[int], second: Sequence[int]) -> list[float]:
    if len(first) != len(second):
        return [math.inf]
    return [max(a, b) / max(min(a, b), 1) for a, b in zip(first, second, strict=True)]


def made_for(device: torch.device) -> dict[str, str]:
    """What a timing depends on."""
    return {
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "tilefuse": tilefuse.__version__,
        "torch": str(torch.__version__),
        "cuda": str(torch.version.cuda),
        "triton": _triton_version(),
    }


def _triton_version() -> str:
    import triton

    return triton.__version__


def path_for(device: torch.device) -> Path:
    """TILEFUSE_TUNING_FILE, or a file in the user's cache that is named for the GPU and the versions."""
    if named := os.environ.get("TILEFUSE_TUNING_FILE"):
        return Path(named)
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    identity = made_for(device)
    name = re.sub(r"\W+", "-", identity["gpu"]).strip("-").lower()
    return Path(cache, "tilefuse", f"tuning-{name}-{_sha256(identity)[:8]}.json")


@functools.cache
def winners(device: torch.device) -> Winners:
    """The device's file, read once. Without one, or with one that cannot be used, there are no winners."""
    if device.type == "cpu":
        return Winners()
    path = path_for(device)
    try:
        return Winners(_read(path, made_for(device)))
    except FileNotFoundError:
        pass
    except (OSError, ValueError) as error:
        _warn_once(f"tilefuse ignores {path}: {error}. Run `tilefuse tune` to write it anew.")
    return Winners()


def save(device: torch.device) -> Path:
    """Writes the device's winners. A reader sees the old file or the new one, never a partial one."""
    path, entries = path_for(device), winners(device).entries
    content = {"format": FORMAT, "made_for": made_for(device), "sha256": _sha256(entries), "winners": entries}
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.{os.getpid()}.draft")
    try:
        temporary.write_text(json.dumps(content) + "\n", encoding="utf-8")
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    return path


def _read(path: Path, identity: dict[str, str]) -> dict[str, list[Any]]:
    try:
        content = json.loads(path.read_bytes())
        version = content["format"]
        if version == FORMAT:
            entries, intact = content["winners"], content["sha256"] == _sha256(content["winners"])
            other = {name: content["made_for"][name] for name in identity}
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ValueError("it is damaged, or is not a tuning file") from None
    if version != FORMAT:
        raise ValueError(f"its format is {version!r}, and this release reads {FORMAT}")
    if not intact:
        raise ValueError("it is damaged: its checksum does not match")
    for name, wanted in identity.items():
        if other[name] != wanted:
            raise ValueError(f"it was made for {name} {other[name]!r}, and this is {wanted!r}")
    return entries


def _sha256(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
