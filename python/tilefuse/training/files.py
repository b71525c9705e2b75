"""The version of a run's formats, and writing that a kill or a power cut cannot tear."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FORMAT = 1
STAGE = ".tilefuse-partial"


def check_format(version: Any, path: Path) -> None:
    if version > FORMAT:
        raise ValueError(
            f"{path} has format {version}, and this tilefuse reads up to {FORMAT}: upgrade tilefuse"
        )


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder. Each file that is written there then replaces its namesake in `folder`, whole."""
    stage = folder / STAGE
    shutil.rmtree(stage, ignore_errors=True)  # a killed writer's
    stage.mkdir()
    try:
        yield stage
        for file in sorted(x for x in stage.rglob("*") if x.is_file()):
            target = folder / file.relative_to(stage)
            target.parent.mkdir(exist_ok=True)
            file.chmod(stage.stat().st_mode & 0o666)  # by the umask; safetensors would shut out the group
            _sync(file)
            os.replace(file, target)
            _sync(target.parent)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
