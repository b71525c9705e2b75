"""Reasons not to start a command. They are found before any work, and told in one line."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path

from tilefuse.utils import extras


class RefusalError(Exception):
    """The message is all that the user sees."""


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Around the library's own checks of an option or a file, whose messages name the cause."""
    try:
        yield
    except (ValueError, OSError) as error:
        raise RefusalError(error) from error


def require_extra(*modules: str) -> None:
    """Refuses at once, where the work would import these only after it has begun."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise extras.missing(module)


def require_writable(option: str, path: Path) -> None:
    """Tries `path` without harm to what it holds, and leaves no new file."""
    existed = os.path.lexists(path)
    try:
        path.open("a").close()
    except OSError as error:
        raise RefusalError(f"{option}: cannot write {path}: {error.strerror}") from error
    if not existed:
        path.unlink()


def require_picture(option: str, path: Path) -> None:
    require_extra("matplotlib")
    if path.suffix.lower() not in (".png", ".jpg", ".svg", ".pdf"):
        raise RefusalError(f"{option} must end in .png, .jpg, .svg or .pdf; got {path}")
    require_writable(option, path)
