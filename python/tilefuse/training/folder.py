"""A run's folder: its lock, its run.json, and what --overwrite may delete."""

import errno
import json
import os
from pathlib import Path
from typing import Any, Self

from tilefuse.utils.checks import check_format
from tilefuse.utils.files import STAGE, staged

FORMAT = 1
LOCK = ".lock"
IGNORED_FILES = {LOCK, STAGE, "lost+found", ".DS_Store"}
ENCODER_FILES = ("config.json", "model.safetensors")
START = "start"  # the folder of the weights that a run with `init` began from
RECORD_TYPES = {
    "format": int,
    "method": str,
    "preset": str,
    "settings": dict,
    "seed": int,
    "length": dict,
    "data": dict,
    "hardware": dict,
}


class RunFolder:
    """No run is changed before `claim`. Leaving the `with` block releases the lock."""

    def __init__(self, path: Path, *, resume: bool, overwrite: bool) -> None:
        if resume and overwrite:
            raise ValueError("--resume continues a run and --overwrite replaces it: give one of them")
        self.path, self.resume, self.overwrite = path, resume, overwrite
        self.checkpoint, self.encoder = path / "checkpoint.safetensors", path / "encoder"
        self.log, self.tensorboard = path / "log.jsonl", path / "tensorboard"
        self.start, self.targets = path / START, path / "targets.safetensors"
        self.config = path / "config.toml"
        self._lock: int | None = None
        self._inspected: dict[str, Any] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock is not None:
            os.close(self._lock)

    def inspect(self) -> dict[str, Any] | None:
        """The record of the run to resume, or None for a new run. Raises if the folder may not be used."""
        nearest = next(x for x in (self.path, *self.path.absolute().parents) if os.path.lexists(x))
        if not nearest.is_dir():
            raise ValueError(f"cannot make a run folder at {self.path}: {nearest} is not a folder")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise ValueError(f"cannot make a run folder at {self.path}: {nearest} is not writable")
        if self._read_record() is None:
            return None
        self._take_lock()
        self._inspected = record = self._read_record()
        if record and not self.resume and not self.overwrite:
            if self.is_finished(record):
                raise ValueError(f"{self.path} holds a finished run: choose another --out, or --overwrite it")
            raise ValueError(f"{self.path} holds an unfinished run: --resume it, or --overwrite it")
        return record if self.resume else None

    def is_finished(self, record: dict[str, Any]) -> bool:
        return "result" in record and all((self.encoder / name).exists() for name in ENCODER_FILES)

    def claim(self, record: dict[str, Any]) -> None:
        """Creates and locks the folder, clears a run that is to be overwritten, and writes run.json."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._take_lock()
        if self._read_record() != self._inspected:
            raise ValueError(f"another process has just trained into {self.path}")
        if self.overwrite and self._inspected:
            self._clear(self._inspected)
        self.write_record(record)

    def write_record(self, record: dict[str, Any]) -> None:
        with staged(self.path) as stage:
            (stage / "run.json").write_text(json.dumps({"format": FORMAT} | record, indent=2) + "\n")

    def _read_record(self) -> dict[str, Any] | None:
        file = self.path / "run.json"
        if not file.exists():
            names = sorted(set(os.listdir(self.path)) - IGNORED_FILES) if self.path.exists() else []
            if names:
                raise ValueError(
                    f"{self.path} is not a run's folder, and holds {names[0]!r}: choose a new or empty --out"
                )
            return None
        try:
            record = json.loads(file.read_bytes())
        except ValueError:
            record = None
        if isinstance(record, dict) and isinstance(record.get("format"), int):
            check_format(record["format"], FORMAT, file)
            if all(isinstance(record.get(key), kind) for key, kind in RECORD_TYPES.items()):
                return record
        raise ValueError(f"{file} is damaged, or is not tilefuse's: restore it, or choose another --out")

    def _take_lock(self) -> None:
        # Unlike flock's, this lock is not inherited by data workers, which outlive a killed run for a while.
        if self._lock is None:
            self._lock = os.open(self.path / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            os.lockf(self._lock, os.F_TLOCK, 0)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise ValueError(f"another process is training into {self.path}") from None
            raise OSError(f"cannot lock {self.path / LOCK}: {error.strerror}") from error

    def _clear(self, record: dict[str, Any]) -> None:
        """Deletes the run's own files, newest first, so that a kill leaves a valid earlier state."""
        drawn = record.get("result", {}).get("pictures", [])
        for file in [
            *(x for x in self.path.glob("pictures/*") if x.name in drawn),
            *(
                x / name
                for x in (self.encoder, self.start)
                for name in (*ENCODER_FILES, "preprocessor_config.json")
            ),
            self.checkpoint,
            self.targets,
            self.config,
            self.log,
            *self.tensorboard.glob("events.out.tfevents.*"),
        ]:
            file.unlink(missing_ok=True)
