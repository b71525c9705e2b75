"""Usage errors: checks that run before a command's work, and report in one line."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path

from tilefuse.utils import extras


class UsageError(Exception):
    """A usage error. `main` prints its message without a traceback and exits with status 2."""


@contextlib.contextmanager
def as_usage_error() -> Iterator[None]:
    """Re-raises the library's ValueError or OSError as a `UsageError`."""
    try:
        yield
    except (ValueError, OSError) as error:
        raise UsageError(error) from error


def require_extra(*modules: str) -> None:
    """Fails early if a module of the train extra is missing, rather than partway through the work."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise extras.missing(module)


def require_writable(option: str, path: Path) -> None:
    """Checks that `path` can be written, without changing it or leaving a new file."""
    existed = os.path.lexists(path)
    try:
        path.open("a").close()
    except OSError as error:
        raise UsageError(f"{option}: cannot write {path}: {error.strerror}") from error
    if not existed:
        path.unlink()


def require_image_path(option: str, path: Path) -> None:
    require_extra("matplotlib")
    if path.suffix.lower() not in (".png", ".jpg", ".svg", ".pdf"):
        raise UsageError(f"{option} must end in .png, .jpg, .svg or .pdf; got {path}")
    require_writable(option, path)
