"""Reads a workbook or a DataFrame as text cells that parse back to the same values in any locale."""

import datetime
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tilefuse.chainzrule.tables.table import Grid, check_size, format_list, quoted
from tilefuse.utils.extras import train_extra

_UNCOMPUTED = re.compile(
    rb'<c r="([A-Z]+\d+)"(?![^>]*t="str")[^>]*><f[^>]*?(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')


def read_frame(frame: pd.DataFrame) -> Grid:
    """The column names become line 0, so that the rows count from 1."""
    check_size("the DataFrame", cells=frame.size)
    cells = np.vstack([[[str(x) for x in frame.columns]], _as_text(frame)], dtype=object)
    return Grid("the DataFrame", cells, np.arange(len(cells)), np.full(len(cells), frame.shape[1]), None)


def read_workbook(path: Path, sheet: str | None) -> Grid:
    with train_extra():
        from openpyxl.utils import range_boundaries

    try:
        with zipfile.ZipFile(path) as archive, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # it warns about unsupported styles
            check_size(str(path), size=sum(x.file_size for x in archive.infolist()))
            with pd.ExcelFile(path, engine="openpyxl") as workbook:
                name, notes = _choose_sheet(workbook, path, sheet)
                source = f"{path} (sheet {quoted(name)})" if len(workbook.sheet_names) > 1 else str(path)
                xml = archive.read(workbook.book[name]._worksheet_path)
                _check_sheet(source, xml)
                cells = _as_text(pd.read_excel(workbook, name, header=None, dtype=object, na_filter=False))
    except Exception as error:  # zip, zlib and XML each raise their own types
        if isinstance(error, OSError) or str(path) in str(error):
            raise
        raise ValueError(
            f"{path} is not an xlsx workbook, or is damaged or locked by a password ({error})"
        ) from error
    for area in _MERGED.findall(xml):  # copy a vertically merged value into each of its rows
        left, top, right, bottom = range_boundaries(area.decode())
        if left == right and top <= cells.shape[0] and left <= cells.shape[1]:
            cells[top:bottom, left - 1] = cells[top - 1, left - 1]
    return Grid(source, cells, np.arange(len(cells)) + 1, np.full(len(cells), cells.shape[1]), None, notes)


def _choose_sheet(workbook: pd.ExcelFile, path: Path, sheet: str | None) -> tuple[str, list[str]]:
    names = workbook.sheet_names
    if sheet is not None:
        found = [x for x in names if x.strip().casefold() == sheet.strip().casefold()]
        found += [x for position, x in enumerate(names, 1) if str(position) == sheet]
        if not found:
            raise ValueError(
                f"--sheet: {path} has no sheet {quoted(sheet)}; it has {format_list(map(quoted, names), 12)}"
            )
        return found[0], []
    visible = [x for x in names if workbook.book[x].sheet_state == "visible"] or names
    row_widths = {x: (pd.read_excel(workbook, x, header=None, nrows=50).notna().sum(axis=1)) for x in visible}
    tables = (
        [x for x in visible if (row_widths[x] > 1).sum() > 1]
        or [x for x in visible if row_widths[x].any()]
        or visible
    )
    others = (
        f"Read sheet {quoted(tables[0])}, and not {format_list(map(quoted, tables[1:]))}; --sheet chooses."
    )
    return tables[0], [others] if tables[1:] else []


def _check_sheet(source: str, xml: bytes) -> None:
    from openpyxl.utils import column_index_from_string

    if formula := _UNCOMPUTED.search(xml):
        raise ValueError(
            f"{source}: the formula in {formula[1].decode()} has no stored value; "
            "open the file in a spreadsheet program and save it"
        )
    # pandas loads the whole bounding rectangle, which one stray cell can make huge.
    letters = set(re.findall(rb'<c r="([A-Z]+)\d+"[^>/]*>', xml))
    if last := re.match(rb'(?s).*<c r="[A-Z]+(\d+)"[^>/]*>', xml):
        check_size(source, cells=int(last[1]) * max(column_index_from_string(x.decode()) for x in letters))


def _as_text(frame: pd.DataFrame) -> np.ndarray:
    return np.frompyfunc(_text, 1, 1)(frame.to_numpy(object))


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if pd.isna(value) is True:
        return ""
    if isinstance(value, (float, np.floating)):
        text = repr(float(value)).removesuffix(".0")
        # 1.234 could be read as 1234, so write 1.2340.
        return text + "0" if re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text) else text
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(abs(value.total_seconds()), 60)
        clock = f"{'-' * (value.days < 0)}{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
        return clock.removesuffix(".000000")
    return str(value).removesuffix(" 00:00:00")
