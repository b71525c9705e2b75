"""Several folders, lists or sets of shards as one data set."""

import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tilefuse.data.folders import Files
from tilefuse.data.images import Images, Streamed


class Concatenated(Streamed):
    def __init__(self, parts: list[Streamed], labels: Tensor | None, classes: list[str] | None) -> None:
        super().__init__(labels, classes)
        self.parts, self.starts = parts, np.cumsum([0, *map(len, parts)])
        for part in parts:
            self.unreadable |= part.unreadable

    def __len__(self) -> int:
        return int(self.starts[-1])

    def name(self, row: int) -> str:
        part, row = self._locate(row)
        return part.name(row)

    def read(self, row: int, side: int) -> tuple[np.ndarray, tuple[int, int]]:
        part, row = self._locate(row)
        part.square = self.square
        return part.read(row, side)

    def signature(self) -> bytes:
        return b"".join(part.signature() for part in self.parts)

    def _locate(self, row: int) -> tuple[Streamed, int]:
        index = self.starts.searchsorted(row, side="right") - 1
        return self.parts[index], row - int(self.starts[index])


def join(parts: list[Images]) -> Images:
    """Each part must be a whole source of files or shards. A file that several parts have counts once."""
    if len(parts) == 1:
        return parts[0]
    sources = [part._source for part in parts if isinstance(part._source, Streamed)]
    if len(sources) < len(parts):
        raise ValueError("only folders, lists of paths and shards can be combined, and arrays cannot")
    labels, classes = _joint_labels(parts)
    files = [source for source in sources if isinstance(source, Files)]
    if len(files) < len(sources):
        return Images(Concatenated(sources, labels, classes))
    # As one set of files, they can be cached.
    root = os.path.commonpath([os.path.normpath(source.root) for source in files])
    paths = (os.path.join(source.root, name) for source in files for name in source.names)
    rows = {os.path.relpath(path, root): row for row, path in enumerate(paths)}
    return Images(
        Files(Path(root), list(rows), None if labels is None else labels[list(rows.values())], classes)
    )


def _joint_labels(parts: list[Images]) -> tuple[Tensor | None, list[str] | None]:
    """Classes are matched by name, or by number if no part names them."""
    labels = [x for part in parts if (x := part.labels) is not None]
    names = [part.classes for part in parts if part.classes]
    if len(labels) < len(parts) or 0 < len(names) < len(parts):
        return None, None
    if not names:
        return torch.cat(labels), None
    ids = {name: number for number, name in enumerate(sorted(set().union(*names)))}
    renumbered = [torch.tensor([ids[name] for name in own])[x] for own, x in zip(names, labels, strict=True)]
    return torch.cat(renumbered), list(ids)
