"""The public interface of whichever tilefuse is imported, as plain data."""

import dataclasses
import importlib
import inspect

import typer

from tilefuse.cli.app import app

# Those with an `__all__`.
MODULES = [
    "tilefuse",
    *(
        f"tilefuse.{name}"
        for name in [
            "bench",
            "chainzrule",
            "chainzrule.study",
            "chainzrule.tables",
            "check",
            "curation",
            "data",
            "encoders",
            "evaluation",
            "integrations.sentence_transformers",
            "integrations.transformers",
            "methods",
            "methods.presets",
            "nn",
            "reference",
            "tracking",
            "training",
            "views",
        ]
    ),
]
# Public because the docs name them.
DOCUMENTED = ["tilefuse.hha.encode_hha", "tilefuse.demo.run", "tilefuse.chainzrule.text.embed"]


def public_objects():
    """Dotted name -> object, with the classes' methods, properties and fields."""
    names = [f"{module}.{x}" for module in MODULES for x in importlib.import_module(module).__all__]
    found = {}
    for name in names + DOCUMENTED:
        module, _, attribute = name.rpartition(".")
        found[name] = value = getattr(importlib.import_module(module), attribute)
        if inspect.isclass(value):
            found |= {f"{name}.{member}": getattr(value, member, None) for member in _members(value)}
    return found


def _members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("tilefuse")]
    names = {name for base in ours for name in vars(base)}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    return sorted(name for name in names if not name.startswith("_") or name == "__call__")


def parameters(value):
    """A callable's parameters, each as [name, kind, its default's repr or None]. None for other values."""
    if not callable(value) or (isinstance(value, type) and issubclass(value, BaseException)):
        return None
    return [
        [x.name, x.kind.name, None if x.default is x.empty else _stable_repr(x.default)]
        for x in inspect.signature(value).parameters.values()
    ]


def _stable_repr(value):
    return "<callable>" if callable(value) else repr(value)


def commands(command=None, path="tilefuse"):
    """Each command's path -> its flags and arguments, each with its default's repr."""
    command = command or typer.main.get_command(app)
    found = {path: {flag: repr(x.default) for x in command.params for flag in x.opts + x.secondary_opts}}
    for name, child in getattr(command, "commands", {}).items():
        found |= commands(child, f"{path} {name}")
    return found
