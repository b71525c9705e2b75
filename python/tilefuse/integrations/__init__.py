"""The fused ops inside other libraries. Each submodule imports its library when it is first used."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name not in ("sentence_transformers", "transformers"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
