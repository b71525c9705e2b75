"""A program written against a release keeps working."""

import json

import pytest

from tests.compatibility import interface

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
BY_NAME = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")


def breaks(old, new):
    """The old parameters that a call can no longer pass as it did, and the new ones that it would have to."""
    now = {name: (index, kind, default) for index, (name, kind, default) in enumerate(new)}
    broken = [
        name
        for name, kind, default in new
        if default is None and not kind.startswith("VAR") and name not in {x[0] for x in old}
    ]
    for index, (name, kind, default) in enumerate(old):
        new_index, new_kind, new_default = now.get(name, (None, None, None))
        if (
            (kind in POSITIONAL and (new_index != index or new_kind not in POSITIONAL))
            or (kind in BY_NAME and new_kind not in BY_NAME)
            or (kind.startswith("VAR") and kind not in {x[1] for x in new})
            or default not in (None, new_default)
        ):
            broken.append(name)
    return broken


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (lambda a, b=1, extra=0, *, c=2, more=0: None, []),
        (lambda a=0, b=1, c=2: None, []),
        (lambda a, *, b=1, c=2: None, ["b"]),
        (lambda a, extra=0, b=1, *, c=2: None, ["b"]),
        (lambda a, b=1, *, c=3: None, ["c"]),
        (lambda a, b=1: None, ["c"]),
        (lambda a, b=1, *, c=2, required: None, ["required"]),
        (lambda a, /, b=1, *, c=2: None, ["a"]),
    ],
)
def test_what_counts_as_a_break(new, broken):
    old = interface.parameters(lambda a, b=1, *, c=2: None)
    assert breaks(old, interface.parameters(new)) == broken


def test_every_name_remains_and_takes_the_same_calls(release):
    then, now = json.loads((release / "names.json").read_text()), interface.public_objects()
    assert sorted(set(then) - set(now)) == []
    broken = {
        name: breaks(old, interface.parameters(now[name])) for name, old in then.items() if old is not None
    }
    assert {name: x for name, x in broken.items() if x} == {}


def test_every_command_keeps_its_flags_and_their_defaults(release):
    now = interface.commands()
    for command, flags in json.loads((release / "commands.json").read_text()).items():
        assert {flag: now[command].get(flag) for flag in flags} == flags, command
