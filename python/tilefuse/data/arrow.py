"""Parquet files and Hugging Face data sets, read through `datasets`, which maps them from its cache."""

import contextlib
import glob
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tilefuse.data.datasets import IMAGE_KEYS, LABEL_KEYS
from tilefuse.data.images import Images, Streamed, UnreadableError, evenly_spaced
from tilefuse.data.pixels import decode
from tilefuse.utils.extras import train_extra
from tilefuse.utils.printing import first_line

with train_extra():
    import datasets
    import pyarrow as pa


class Rows(Streamed):
    """The image column of a table. `parts` gives the name and the length of each file or split in it."""

    def __init__(self, table: Any, parts: Mapping[str, int], folder: str = "") -> None:
        super().__init__(*_labels(table))
        self.column = _image_column(table, next(iter(parts)))
        # In this format, the library decodes nothing.
        self.table = table.select_columns([self.column]).with_format("arrow")
        self.folder, self.parts, self.starts = folder, list(parts), np.cumsum([0, *parts.values()])

    def __len__(self) -> int:
        return len(self.table)

    def name(self, row: int) -> str:
        return str(Path(self.folder, self.short_name(row)))

    def short_name(self, row: int) -> str:
        part = self.starts.searchsorted(row, side="right") - 1
        return f"{self.parts[part]}/{row - self.starts[part]}"

    def read(self, row: int, side: int) -> tuple[np.ndarray, tuple[int, int]]:
        if not (image := self._cell(row)):
            raise UnreadableError("the row has no image")
        return decode(image, side, square=self.square)

    def signature(self) -> bytes:
        cells = (self._cell(row) for row in evenly_spaced(len(self), 64))
        return str([len(self), *(len(cell or "") for cell in cells)]).encode()

    def _cell(self, row: int) -> bytes | str | None:
        """A file's contents, or else its path."""
        cell = self.table[row][self.column][0].as_py()
        return cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell


def open_parquet(root: Path, names: list[str]) -> Images:
    tables, damaged = {}, {}
    with _quiet():
        for name in names:
            try:
                tables[name] = datasets.Dataset.from_parquet(glob.escape(str((root / name).absolute())))
            except (datasets.exceptions.DatasetGenerationError, pa.ArrowInvalid) as error:
                cause = error.__cause__ or error
                if isinstance(cause, OSError) and cause.errno:  # such as a full disk
                    raise cause from None
                damaged[str(root / name)] = f"a damaged shard: {first_line(cause)}"
    if not tables:
        name, reason = next(iter(damaged.items()))
        raise ValueError(f"no parquet file can be read; {name} is {reason}")
    images = open_splits(tables, list(tables), str(root))
    for name, reason in damaged.items():
        images._source.skip_named(name, reason)
    return images


def load_splits(source: Any) -> Mapping[str, Any]:
    """The tables of a DatasetDict, of a folder that `save_to_disk` wrote, or of a data set on the hub."""
    try:
        if isinstance(source, Path):
            with _quiet():
                source = datasets.load_from_disk(source)
        elif isinstance(source, str):
            source = datasets.load_dataset(source)
    except (KeyError, OSError, RuntimeError, pa.ArrowException) as error:
        raise ValueError(f"cannot load the data set {source}: {first_line(error)}") from error
    return source if isinstance(source, Mapping) else {"train": source}


def open_splits(tables: Mapping[str, Any], names: list[str], folder: str) -> Images:
    table = datasets.concatenate_datasets([tables[name] for name in names])
    return Images(Rows(table, {name: len(tables[name]) for name in names}, folder))


def _image_column(table: Any, where: str) -> str:
    def holds_files(kind: pa.DataType) -> bool:
        is_binary = pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
        return is_binary or (pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0)

    found = [field.name for field in table.data.schema if holds_files(field.type)]
    found = [name for name in IMAGE_KEYS if name in found][:1] or found
    if len(found) != 1:
        kind = (
            f"several image columns, {found}"
            if found
            else f"no column of image files in {table.column_names}"
        )
        raise ValueError(f"{where} has {kind}; name the one to use {IMAGE_KEYS[0]!r}")
    return found[0]


def _labels(table: Any) -> tuple[torch.Tensor | None, list[str] | None]:
    """None if any row has no label, which the hub's test splits mark with -1."""
    if (name := next((x for x in LABEL_KEYS if x in table.column_names), None)) is None:
        return None, None
    column = table.with_format("arrow")[name]
    if column.null_count or not len(column):
        return None, None
    values = column.to_numpy(zero_copy_only=False)
    if isinstance(values[0], str):
        classes, labels = np.unique(values, return_inverse=True)
        return torch.tensor(labels), classes.tolist()
    if values.dtype.kind not in "iub" or values.min() < 0:
        return None, None
    return torch.tensor(values.astype(np.int64)), getattr(table.features[name], "names", None)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences the library's bar for each file, and its own report of a damaged one."""
    level, bars = datasets.logging.get_verbosity(), datasets.is_progress_bar_enabled()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        datasets.logging.set_verbosity(level)
        if bars:
            datasets.enable_progress_bars()
