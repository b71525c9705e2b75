"""Atomic writes: a kill or a power cut leaves the old file or the new one, never a partial one."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

STAGE = ".tilefuse-partial"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names `path` in an OSError that names no file, as that of a full disk does not."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = str(path)
        raise


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields an empty folder. Each file written there then replaces the one of that name in `folder`."""
    stage = folder / STAGE
    shutil.rmtree(stage, ignore_errors=True)  # left by a killed writer
    stage.mkdir()
    try:
        with writing(folder):
            yield stage
        for file in sorted(x for x in stage.rglob("*") if x.is_file()):
            target = folder / file.relative_to(stage)
            target.parent.mkdir(exist_ok=True)
            file.chmod(stage.stat().st_mode & 0o666)  # follow the umask; safetensors writes 0600
            _sync(file)
            os.replace(file, target)
            _sync(target.parent)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write, which then replaces `path`."""
    path = path.resolve()
    with tempfile.TemporaryDirectory(prefix=f"{STAGE}-", dir=path.parent) as folder, writing(path):
        yield (partial := Path(folder, path.name))
        _sync(partial)
        os.replace(partial, path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with writing(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
