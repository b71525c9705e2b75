"""A run's figures, as JSON lines and for TensorBoard."""

import json
import math
import os
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

Entry = dict[str, float]


class Log:
    """Goes on after `step`. What a killed run wrote past its checkpoint is dropped."""

    def __init__(self, path: Path, tensorboard: Path, step: int) -> None:
        self.file = path.open("a+b")
        self.file.seek(0)
        kept = 0
        for line in self.file:
            if not _is_whole(line, step):
                break
            kept += len(line)
        self.file.truncate(kept)
        self.file.seek(kept)
        self.board = SummaryWriter(str(tensorboard.absolute()), purge_step=step + 1, flush_secs=20)

    def write(self, entries: list[Entry]) -> None:
        for entry in entries:
            finite = {name: value if math.isfinite(value) else None for name, value in entry.items()}
            self.file.write(json.dumps(finite).encode() + b"\n")
        self.file.flush()

    def plot(self, entry: Entry) -> None:
        for name, value in entry.items():
            if name != "step":
                self.board.add_scalar(name, value, entry["step"])

    def sync(self) -> None:
        """Before a checkpoint, so that the log never ends earlier."""
        os.fsync(self.file.fileno())
        self.board.flush()

    def close(self) -> None:
        self.file.close()
        self.board.close()


def _is_whole(line: bytes, last_step: int) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] <= last_step
    except (ValueError, KeyError, TypeError):
        return False
