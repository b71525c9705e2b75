"""Writes a run's settings as a TOML file for `tilefuse train --config`."""

from typing import Any

import tomli_w

from tilefuse.utils.printing import printable


def config_text(record: dict[str, Any]) -> str:
    """`record` is the run's run.json."""
    options = {"method": record["method"], "preset": record["preset"], "data": record["data"]["source"]}
    options |= {"seed": record["seed"], **record["length"]}
    if micro_batch := record["hardware"].get("micro_batch"):  # it decides BatchNorm's statistics
        options["micro_batch"] = micro_batch
    settings = {name: value for name, value in record["settings"].items() if name != "epochs"}
    return tomli_w.dumps(_toml_value(options | {"settings": settings}))


def _toml_value(value: Any) -> Any:
    """TOML has no null, and no room for the bytes of a file name that is not UTF-8."""
    if isinstance(value, dict):
        return {name: _toml_value(x) for name, x in value.items()}
    if isinstance(value, list):
        return list(map(_toml_value, value))
    return "none" if value is None else printable(value) if isinstance(value, str) else value
