"""Reads a file or a DataFrame into a `Table` of its data rows."""

import collections
import os
import re
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from tilefuse.chainzrule.tables import layout
from tilefuse.chainzrule.tables.delimited import read_delimited
from tilefuse.chainzrule.tables.header import HeaderHints, find_start
from tilefuse.chainzrule.tables.sheets import read_frame, read_workbook
from tilefuse.chainzrule.tables.table import (
    Grid,
    Reading,
    Table,
    check_size,
    format_lines,
    format_list,
    quoted,
)
from tilefuse.utils.extras import train_extra

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame
WORKBOOKS = (".xlsx", ".xlsm", ".xls")
_OTHER_FORMATS = (".xlsb", ".ods", ".numbers", ".json", ".jsonl", ".safetensors")


def read_table(source: Source, reading: Reading | None = None, hints: HeaderHints | None = None) -> Table:
    reading, hints = reading or Reading(), hints or HeaderHints()
    name = "the DataFrame" if isinstance(source, pd.DataFrame) else str(source)
    opened = source if isinstance(source, pd.DataFrame) else _read_file(Path(source), reading, hints)
    grid = opened if isinstance(opened, Grid) else read_frame(opened, name)
    grid.cells = np.frompyfunc(_stripped, 1, 1)(grid.cells)
    if isinstance(opened, pd.DataFrame):
        start, rows = 0, np.arange(1, len(grid.cells))
        has_header = not isinstance(opened.columns, pd.RangeIndex)
    else:
        layout.drop_blanks(grid)
        layout.align_row_names(grid)
        start, has_header = find_start(grid, reading.header, hints)
        if start:
            grid.notes.append(f"Skipped {format_lines(grid.lines[:start])}, above the table.")
        rows = layout.data_rows(grid, start, has_header)
    if not len(rows):
        raise ValueError(f"{grid.source} has no rows of data")
    used = (grid.cells[rows] != "").any(0) | (grid.cells[start] != "")
    # With no header, an empty last cell still counts as a column.
    width = np.flatnonzero(used)[-1] + 1 if has_header else grid.lengths[rows].min()
    width = max(width, 1 + np.flatnonzero(used).max(initial=0))
    titles = [_clean_title(x) for x in grid.cells[start, :width]] if has_header else None
    names = _unique_names(titles or [""] * width, grid.notes)
    cells, lines = grid.cells[rows, :width], grid.lines[rows]
    dtypes = list(getattr(opened, "dtypes", ()))
    return Table(grid.source, names, titles, cells, lines, grid.separator, reading, grid.notes, dtypes)


def _read_file(path: Path, reading: Reading, hints: HeaderHints) -> Grid | pd.DataFrame:
    suffix = path.suffix.lower()
    if path.is_dir() or not path.exists():
        raise ValueError(f"{path} is a folder, not a table" if path.is_dir() else f"{path} does not exist")
    if suffix in _OTHER_FORMATS:
        raise ValueError(f"{path} is a {suffix} file; a table must be CSV, TSV, xlsx, xls or parquet")
    check_size(str(path), size=path.stat().st_size)
    if suffix in WORKBOOKS:
        return read_workbook(path, reading.sheet)
    if reading.sheet is not None:
        raise ValueError(f"--sheet is for xlsx and xls files, and {path} is not one")
    if suffix != ".parquet":
        return read_delimited(path, reading, hints.single_column)
    with train_extra():
        from pyarrow import ArrowException, parquet
    try:
        metadata = parquet.read_metadata(path)
        check_size(str(path), cells=metadata.num_rows * metadata.num_columns)
        frame = pd.read_parquet(path)
    except (ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a parquet file, or is damaged ({error})") from error
    return frame.reset_index(drop=not any(frame.index.names), allow_duplicates=True)


def _stripped(cell: str) -> str:
    cell = cell.strip().strip("\ufeff\u200b")
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell  # Excel's ="007" idiom


def _clean_title(cell: str) -> str:
    """Strips the "# " of numpy headers and the "Unnamed: 0" of pandas indexes."""
    return " ".join(re.sub(r"^# |^Unnamed: \d+$", "", cell).split())


def _unique_names(titles: list[str], notes: list[str]) -> list[str]:
    names: list[str] = []
    taken: set[str] = set()
    for position, title in enumerate(titles, 1):
        name, copy = title or f"column {position}", 1
        while name in taken:
            copy += 1
            name = f"{title or f'column {position}'} ({copy})"
        names.append(name)
        taken.add(name)
    repeated = [title for title, count in collections.Counter(titles).items() if title and count > 1]
    if repeated:
        listed = format_list(map(quoted, repeated))
        notes.append(f"Several columns are called {listed}; their order tells them apart.")
    return names
