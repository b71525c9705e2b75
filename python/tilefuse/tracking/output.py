"""The output folder. A new result replaces the previous one as a whole, and no other file is touched."""

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from tilefuse.utils.files import staged
from tilefuse.utils.printing import printable

MANIFEST = ".tilefuse-track.json"  # the name and SHA-256 of each file that was written
_FORMAT = 1


def check_output(out: Path, names: Collection[str], inputs: dict[str, list[Path]]) -> None:
    """Raises ValueError if writing `names` into `out` would overwrite an input or a user's file.

    `inputs` maps each argument's name to its paths.
    """
    if not os.path.lexists(out):
        return
    if not out.is_dir():
        raise ValueError(f"out is {printable(out)}, which is not a folder")
    for argument, paths in inputs.items():
        if any(path.is_dir() and path.samefile(out) for path in paths):
            raise ValueError(f"out is {printable(out)}, the folder of the {argument}; choose another")
    previous = {(out / name).resolve() for name in _previous_files(out, names)}
    for argument, paths in inputs.items():
        for path in paths:
            if path.resolve() in previous:
                raise ValueError(
                    f"the {argument} {printable(path)} is part of the result in {printable(out)}, "
                    "which would be replaced; choose another out"
                )


@contextlib.contextmanager
def replacing(out: Path) -> Iterator[Path]:
    """Yields a staging folder. On success its files replace the result; on an error nothing changes."""
    new = [folder for folder in (out, *out.parents) if not folder.exists()]
    try:
        out.mkdir(parents=True, exist_ok=True)
        with _locked(out), staged(out) as stage:
            yield stage
            digests = {file.name: _digest(file) for file in stage.iterdir()}
            (stage / MANIFEST).write_text(json.dumps({"format": _FORMAT, "files": digests}))
            # With this order, a kill never mixes two results, and leaves no file that the manifest lacks.
            for name in _previous_files(out, digests):
                (out / name).unlink()
            os.replace(stage / MANIFEST, out / MANIFEST)
    except BaseException:
        with contextlib.suppress(OSError):
            for folder in new:
                folder.rmdir()
        raise


def _previous_files(out: Path, names: Collection[str]) -> list[str]:
    """The previous result's files. Raises ValueError if a foreign or edited file would be replaced."""
    digests = _read_manifest(out)
    wanted = {name.casefold() for name in names}  # some file systems ignore case
    found = sorted(name for name in os.listdir(out) if name in digests or name.casefold() in wanted)
    for name in found:
        if not (out / name).is_file() or _digest(out / name) != digests.get(name):
            problem = "has changed since track wrote it" if name in digests else "was not written by track"
            raise ValueError(f"{printable(out / name)} {problem}; move it, or choose another out")
    return found


def _read_manifest(out: Path) -> dict[str, str]:
    if not (out / MANIFEST).exists():
        return {}
    try:
        manifest = json.loads((out / MANIFEST).read_bytes())
        version, digests = int(manifest["format"]), dict(manifest["files"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{printable(out / MANIFEST)} is damaged; choose another out") from error
    if version > _FORMAT:
        raise ValueError(f"{printable(out / MANIFEST)} is a later tilefuse's; upgrade, or choose another out")
    return digests


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another process is tracking into {printable(folder)}") from None
        except OSError:  # NFS can only lock what is open for writing, so never a folder
            pass
        yield
    finally:
        os.close(descriptor)
