"""Reads `tilefuse train`'s settings from --set and from a TOML file."""

import contextlib
import json
import tomllib
from pathlib import Path
from typing import Any

import typer

from tilefuse.cli.errors import UsageError

LENGTHS = ("epochs", "steps", "minutes")
_NOT_IN_A_FILE = ("config", "assignments", "list_settings", "help")


def read_config(context: typer.Context, file: Path | None) -> Path | None:
    """Makes the file's values the other options' defaults, so that the command line wins."""
    if file is None:
        return None
    try:
        values = tomllib.loads(file.expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"--config: cannot read {file}: {error.strerror}") from error
    except ValueError as error:
        raise UsageError(f"--config: {file} is not TOML in UTF-8: {error}") from error
    if not isinstance(settings := values.pop("settings", {}), dict):
        raise UsageError(f"--config: settings in {file} must be a table, [settings]")
    values = _with_underscores(values)
    options = {x.name: x for x in context.command.params if x.name not in _NOT_IN_A_FILE}
    for name, value in values.items():
        if name not in options:
            raise UsageError(
                f"--config: {file} has {name!r}, which is no option; a setting goes under [settings]"
            )
        values[name] = _as_typed(value, options[name].multiple, f"--config: {name} in {file}")
    context.default_map = values
    context.meta["settings"] = {
        name: None if x == "none" else x for name, x in _with_underscores(settings).items()
    }
    return file


def _as_typed(value: Any, multiple: bool, where: str) -> str | list[str]:
    """As text, so that it is checked like the command line's: `steps = 2.5` must not become 2."""
    items = value if isinstance(value, list) and multiple else [value]
    if not items or any(isinstance(x, list | dict) for x in items):
        raise UsageError(f"{where} must be one value{' or a list of them' if multiple else ''}")
    return list(map(str, items)) if multiple else str(value)


def _with_underscores(values: dict[str, Any]) -> dict[str, Any]:
    return {name.replace("-", "_"): value for name, value in values.items()}


def from_file(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "DEFAULT_MAP"


def chosen_settings(
    context: typer.Context, named: dict[str, Any], assignments: list[str], defaults: dict[str, Any]
) -> dict[str, Any]:
    """The file's settings, and over them the command line's. `named` have options of their own."""
    named = {name: value for name, value in named.items() if value is not None}
    filed = context.meta.get("settings", {}) | {
        name: x for name, x in named.items() if from_file(context, name)
    }
    # In TOML "none" is text, and SimCLR's head has such a value.
    filed |= {name: "none" for name, x in filed.items() if x is None and isinstance(defaults.get(name), str)}
    typed = _settings(
        {name: x for name, x in named.items() if not from_file(context, name)}, assignments, defaults
    )
    if "init" in typed:
        from tilefuse.methods.defaults import FROM_TRAINED_WEIGHTS

        # The config.toml of a run from scratch lists these too, with values that would wreck trained weights.
        from_scratch = "init" in filed and filed["init"] is None
        for name in ("encoder", *(FROM_TRAINED_WEIGHTS if from_scratch else ())):
            filed.pop(name, None)
    return filed | typed


def _settings(named: dict[str, Any], assignments: list[str], defaults: dict[str, Any]) -> dict[str, Any]:
    settings = dict(named)
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise UsageError(f"--set takes NAME=VALUE; got {assignment!r}")
        name = name.strip().replace("-", "_")
        value = text if isinstance(defaults.get(name), str) else _parsed(text)
        if settings.setdefault(name, value) != value:
            raise UsageError(f"{name} is given twice: as {settings[name]} and as {value}")
    return settings


def _parsed(text: str) -> Any:
    """A number, true, false, none, several numbers between commas, or else the text."""
    try:
        values = [_value(word) for word in text.lower().strip("()[] ").split(",")]
    except ValueError:
        return text
    return values[0] if len(values) == 1 else tuple(values)


def _value(word: str) -> Any:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(word)
    return json.loads(word.replace("none", "null"))


def written(value: Any) -> str:
    """As --set reads it."""
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return value if isinstance(value, str) else str(value).lower()
