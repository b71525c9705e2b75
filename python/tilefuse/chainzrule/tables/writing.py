"""Writes predictions as CSV, TSV or xlsx, escaping text that a spreadsheet would run as a formula."""

import contextlib
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tilefuse.chainzrule.tables.numbers import is_number, read_numbers
from tilefuse.chainzrule.tables.table import Table
from tilefuse.utils.extras import train_extra
from tilefuse.utils.files import replacing

SUFFIXES = (".csv", ".tsv", ".xlsx")
_MAX_SHEET_ROWS = 2**20 - 1


def as_text(frame: pd.DataFrame, separator: str = ",", escape: bool = True) -> str:
    safe = frame.map(_escape_formula).rename(columns=_escape_formula) if escape else frame
    return safe.to_csv(sep=separator, index=False, float_format="%.10g", lineterminator="\n")


def write_table(frame: pd.DataFrame, path: Path, escape: bool = True) -> None:
    with replacing(path) as partial:
        if path.suffix.lower() == ".xlsx":
            _write_workbook(frame, partial)
        else:
            partial.write_text(
                as_text(frame, "\t" if path.suffix.lower() == ".tsv" else ",", escape), "utf-8"
            )


def typed_cells(table: Table, position: int) -> np.ndarray:
    """A column as numbers, for a workbook, unless that would lose a leading zero, digits or a unit."""
    cells = table.cells[:, position]
    if all((is_number(x) or not x) and not re.search(r"^(0\d|\+|\d{16})", x) for x in set(cells)):
        with contextlib.suppress(ValueError):
            values, _ = read_numbers(table, position, "")
            return np.where(np.isnan(values), "", values.astype(object))
    return cells


def _escape_formula(value: Any) -> Any:
    """Prefixes an apostrophe, which marks text in spreadsheets. Numbers and a lone sign need none."""
    starts_formula = isinstance(value, str) and len(value) > 1 and value[0] in "=+-@"
    return f"'{value}" if starts_formula and not is_number(value) else value


def _write_workbook(frame: pd.DataFrame, path: Path) -> None:
    with train_extra():
        from openpyxl import Workbook
        from openpyxl.cell import WriteOnlyCell

    if len(frame) > _MAX_SHEET_ROWS:
        raise ValueError(
            f"a sheet holds {_MAX_SHEET_ROWS:,} rows, and there are {len(frame):,}; write a CSV file"
        )
    book = Workbook(write_only=True)
    sheet = book.create_sheet("predictions")
    sheet.freeze_panes = "A2"

    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        text = WriteOnlyCell(sheet, re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]", "\ufffd", value))
        text.data_type = "s"
        return text

    for row in (frame.columns, *frame.itertuples(index=False, name=None)):
        sheet.append([cell(x) for x in row])
    book.save(path)
