"""Checks of non-tensor arguments and of file format versions. Every error names the argument or file."""

import numbers
from collections.abc import Collection
from pathlib import Path

import torch


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_integer(name: str, value: int, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}; got {value}")


def check_format(version: int, newest: int, path: Path) -> None:
    if version > newest:
        raise ValueError(
            f"{path} has format {version}, and this tilefuse reads up to {newest}: upgrade tilefuse"
        )
