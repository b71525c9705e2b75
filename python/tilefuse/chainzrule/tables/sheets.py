"""Reads a workbook or a DataFrame as text cells that parse back to the same values in any locale."""

import datetime
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tilefuse.chainzrule.tables.table import Grid, check_size, format_list, quoted
from tilefuse.utils.extras import train_extra

_UNCOMPUTED = re.compile(
    rb'<c r="([A-Z]+\d+)"(?![^>]*t="str")[^>]*><f[^>]*?(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)


def read_frame(frame: pd.DataFrame, source: str) -> Grid:
    """The column names become line 0, so that the rows count from 1."""
    check_size(source, cells=frame.size)
    cells = np.vstack([[[str(x) for x in frame.columns]], _as_text(frame.to_numpy(object))], dtype=object)
    return Grid(source, cells, np.arange(len(cells)), np.full(len(cells), frame.shape[1]), None)


def read_workbook(path: Path, sheet: str | None) -> Grid:
    with train_extra():
        from python_calamine import CalamineError, CalamineWorkbook
    try:
        uncomputed = _check_sheets(path) if zipfile.is_zipfile(path) else {}
        with CalamineWorkbook.from_path(path) as book:
            name, notes = _choose_sheet(book, path, sheet)
            found, names = book.get_sheet_by_name(name, load_merged_cells=True), book.sheet_names
    except (CalamineError, zipfile.error, zlib.error) as error:
        raise ValueError(f"{path} is not a workbook, or is damaged or has a password ({error})") from error
    source = f"{path} (sheet {quoted(name)})" if len(names) > 1 else str(path)
    if formula := uncomputed.get(f"xl/worksheets/sheet{names.index(name) + 1}.xml"):
        fix = "open the file in a spreadsheet program and save it"
        raise ValueError(f"{source}: the formula in {formula[1].decode()} has no stored value; {fix}")
    cells = _as_text(np.array(found.to_python(skip_empty_area=False) or [[""]], object))
    check_size(source, cells=cells.size)
    for (top, left), (bottom, right) in found.merged_cell_ranges or ():
        if left == right and top < cells.shape[0] and left < cells.shape[1]:
            cells[top : bottom + 1, left] = cells[top, left]  # each merged row gets the value
    return Grid(source, cells, np.arange(len(cells)) + 1, np.full(len(cells), cells.shape[1]), None, notes)


def _choose_sheet(book: Any, path: Path, sheet: str | None) -> tuple[str, list[str]]:
    names = book.sheet_names
    if sheet is not None:
        found = [x for x in names if x.strip().casefold() == sheet.strip().casefold()]
        found += [x for position, x in enumerate(names, 1) if str(position) == sheet]
        if not found:
            listed = format_list(map(quoted, names), 12)
            raise ValueError(f"--sheet: {path} has no sheet {quoted(sheet)}; it has {listed}")
        return found[0], []
    visible = [x.name for x in book.sheets_metadata if str(x.visible).endswith(".Visible")] or names
    tops = {x: book.get_sheet_by_name(x, load_merged_cells=False).to_python(nrows=50) for x in visible}
    tables = [x for x in visible if sum(len(row) - row.count("") > 1 for row in tops[x]) > 1]
    first, *others = tables or [x for x in visible if tops[x]] or visible
    note = f"Read sheet {quoted(first)}, and not {format_list(map(quoted, others))}; --sheet chooses."
    return first, [note] * bool(others)


def _check_sheets(path: Path) -> dict[str, re.Match[bytes] | None]:
    """Checks an xlsx file's size, and returns each sheet's first formula that has no stored value."""
    uncomputed = {}
    with zipfile.ZipFile(path) as archive:
        check_size(str(path), size=sum(x.file_size for x in archive.infolist()))
        for name in filter(re.compile(r"xl/worksheets/[^/]+\.xml").fullmatch, archive.namelist()):
            uncomputed[name] = _UNCOMPUTED.search(xml := archive.read(name))
            # calamine loads the whole bounding rectangle, which one stray cell can make huge.
            columns = set(re.findall(rb'<c r="([A-Z]+)\d+"[^>/]*>', xml))
            if last := re.match(rb'(?s).*<c r="[A-Z]+(\d+)"[^>/]*>', xml):
                width = max(sum((x - 64) * 26**i for i, x in enumerate(y[::-1])) for y in columns)
                check_size(str(path), cells=int(last[1]) * width)
    return uncomputed


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if pd.isna(value) is True:
        return ""
    if isinstance(value, (float, np.floating)):
        text = repr(float(value)).removesuffix(".0")
        # 1.234 could be read as 1234, so write 1.2340.
        return text + "0" if re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text) else text
    is_duration = isinstance(value, datetime.timedelta)
    return str(pd.Timedelta(value)) if is_duration else str(value).removesuffix(" 00:00:00")


_as_text = np.frompyfunc(_text, 1, 1)
