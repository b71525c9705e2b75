"""The folder of results. A new result replaces the last one whole, and touches no other file."""

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from tilefuse.utils.files import staged
from tilefuse.utils.printing import printable

RECORD = ".tilefuse-track.json"  # the name and the digest of each file that was written
_FORMAT = 1


def check_output(out: Path, names: Collection[str], inputs: dict[str, list[Path]]) -> None:
    """Raises ValueError unless the files `names` can go into `out` with no harm. `inputs` are by argument."""
    if not os.path.lexists(out):
        return
    if not out.is_dir():
        raise ValueError(f"out is {printable(out)}, which is not a folder")
    for argument, paths in inputs.items():
        if any(path.is_dir() and path.samefile(out) for path in paths):
            raise ValueError(f"out is {printable(out)}, the folder of the {argument}; choose another")
    earlier = {(out / name).resolve() for name in _earlier(out, names)}
    for argument, paths in inputs.items():
        for path in paths:
            if path.resolve() in earlier:
                raise ValueError(
                    f"the {argument} {printable(path)} is part of the result in {printable(out)}, "
                    "which would be replaced; choose another out"
                )


@contextlib.contextmanager
def replacing(out: Path) -> Iterator[Path]:
    """A folder to write into. Its files become the result if all goes well, and else nothing changes."""
    new = [folder for folder in (out, *out.parents) if not folder.exists()]
    try:
        out.mkdir(parents=True, exist_ok=True)
        with _locked(out), staged(out) as stage:
            yield stage
            digests = {file.name: _digest(file) for file in stage.iterdir()}
            (stage / RECORD).write_text(json.dumps({"format": _FORMAT, "files": digests}))
            # In this order, a kill leaves frames of one result only, and each of them on record.
            for name in _earlier(out, digests):
                (out / name).unlink()
            os.replace(stage / RECORD, out / RECORD)
    except BaseException:
        with contextlib.suppress(OSError):
            for folder in new:
                folder.rmdir()
        raise


def _earlier(out: Path, names: Collection[str]) -> list[str]:
    """The files of the last result. Raises ValueError if a file that is not ours is in the way."""
    digests = _recorded(out)
    wanted = {name.casefold() for name in names}  # as some file systems compare them
    found = sorted(name for name in os.listdir(out) if name in digests or name.casefold() in wanted)
    for name in found:
        if not (out / name).is_file() or _digest(out / name) != digests.get(name):
            fault = "has changed since track wrote it" if name in digests else "was not written by track"
            raise ValueError(f"{printable(out / name)} {fault}; move it, or choose another out")
    return found


def _recorded(out: Path) -> dict[str, str]:
    if not (out / RECORD).exists():
        return {}
    try:
        record = json.loads((out / RECORD).read_bytes())
        version, digests = int(record["format"]), dict(record["files"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{printable(out / RECORD)} is damaged; choose another out") from error
    if version > _FORMAT:
        raise ValueError(f"{printable(out / RECORD)} is a later tilefuse's; upgrade, or choose another out")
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
        except OSError:  # NFS locks only what is open for writing, which a folder never is
            pass
        yield
    finally:
        os.close(descriptor)
