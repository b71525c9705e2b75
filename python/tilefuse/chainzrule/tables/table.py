"""Tables of text cells, and the options for reading them. Rows keep their line numbers for messages."""

import dataclasses
import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tilefuse.utils.checks import check_choice

MAX_BYTES = 256 * 10**6  # of a text file, or of a workbook or a compressed file once unpacked
MAX_CELLS = 10**7


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """Options for parsing a table file. Each one that is None is detected from the file.

    Attributes:
        header: Whether the first row of the table names the columns.
        sheet: A workbook's sheet: its name, or its position from 1 as a string.
        encoding: The text encoding of a CSV or TSV file, such as "cp1252" or "utf-16".
        separator: The cell separator: one punctuation mark, a space, or "tab".
        decimal: The decimal mark: "." or ",".
        dates: "dmy" or "mdy", for ambiguous dates like 01/02/2024.

    Example:
        >>> from pathlib import Path
        >>> from tilefuse.chainzrule.tables import Reading, TableModel
        >>> _ = Path("sales.csv").write_text("price;sold\\n" + "1,250;yes\\n4,500;no\\n" * 6)
        >>> model = TableModel.fit("sales.csv", "sold", reading=Reading(decimal=","), max_epochs=1)
        >>> model.report["columns"][0]["remark"]
        '1.25 to 4.5'
    """

    header: bool | None = None
    sheet: str | None = None
    encoding: str = "utf-8"
    separator: str | None = None
    decimal: str | None = None
    dates: str | None = None

    def __post_init__(self) -> None:
        if self.separator is not None and not re.fullmatch(r'tab|[^\w"\n]', self.separator):
            raise ValueError(
                f"--separator must be one punctuation mark, a space or 'tab'; got {self.separator!r}"
            )
        if self.decimal is not None:
            check_choice("--decimal", self.decimal, (".", ","))
        if self.dates is not None:
            check_choice("--dates", self.dates, ("dmy", "mdy"))


@dataclasses.dataclass
class Grid:
    """All of a file's cells, titles and totals included."""

    source: str
    cells: np.ndarray  # (rows, columns) of str
    lines: np.ndarray  # each row's first line number, from 1
    lengths: np.ndarray  # each row's number of cells in the file
    separator: str | None  # None for a workbook or a DataFrame
    notes: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Table:
    """The data rows of a file. `notes` collects what was skipped or assumed, in reading and afterwards."""

    source: str
    names: list[str]  # unique
    titles: list[str] | None  # the header's cells, which may be empty or repeated
    cells: np.ndarray  # (rows, columns) of str, stripped
    lines: np.ndarray
    separator: str | None
    reading: Reading
    notes: list[str]
    dtypes: Sequence[Any] = ()  # of a DataFrame's or a parquet file's columns
    # By column, the date order, or the separator and decimal mark. They settle what the cells leave open.
    notations: dict[int, str] = dataclasses.field(default_factory=dict)
    marks: set[str] | None = None  # the decimal marks found in all columns, computed lazily

    def __len__(self) -> int:
        return len(self.lines)

    def rows(self, mask: np.ndarray) -> "Table":
        return dataclasses.replace(self, cells=self.cells[mask], lines=self.lines[mask])

    def filled_columns(self) -> list[int]:
        return np.flatnonzero((self.cells != "").any(0)).tolist()

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def cell_error(self, column: int, value: str, problem: str) -> ValueError:
        """An error that points to the first cell of a column that holds `value`."""
        line = self.lines[np.argmax(self.cells[:, column] == value)]
        return ValueError(
            f"{self.source}, line {line}: {quoted(value)} in {quoted(self.names[column])} {problem}"
        )

    def find(self, option: str, wanted: str | int) -> int:
        """Returns the 0-based index of a column given by name, or by position from 1 (-1 is the last)."""
        if isinstance(wanted, str):
            titles = [x or name for x, name in zip(self.titles or self.names, self.names, strict=True)]
            found = [index for index, title in enumerate(titles) if title == wanted.strip()]
            for names in (titles, self.names):
                found = found or [index for index, x in enumerate(names) if name_key(x) == name_key(wanted)]
            if len(found) == 1:
                return found[0]
            if found:
                raise ValueError(
                    f"{option}: columns {format_list(str(x + 1) for x in found)} of {self.source} "
                    f"are each called {quoted(wanted)}; give the position of one"
                )
        if not re.fullmatch(r"-?\d+", str(wanted)):
            hint = self.missing_column_hint(str(wanted))
            raise ValueError(f"{option}: {self.source} has no column {quoted(str(wanted))}. {hint}")
        position, width = int(wanted), len(self.names)
        if not 1 <= abs(position) <= width:
            raise ValueError(
                f"{option}: {self.source} has columns 1 to {width} (-1 is the last); got {position}"
            )
        if position < 0 and self.titles is None:  # a trailing separator does not add a column
            width = max([-position, *(x + 1 for x in self.filled_columns())])
        return position - 1 if position > 0 else width + position

    def missing_column_hint(self, name: str) -> str:
        """Suggests a fix for a column name that was not found."""
        if len(self.names) == 1:
            return f"It reads as one column, {quoted(self.names[0])}; if that is wrong, give --separator"
        if self.titles is None:
            return f"It reads as having no header: give a position from 1 to {len(self.names)}, or --header"
        if close := difflib.get_close_matches(name, self.names, 1, 0.75):
            return f"Did you mean {quoted(close[0])}?"
        return f"It has {format_list(map(quoted, self.names), 12)}"


def name_key(name: str) -> str:
    """Normalises a column name, ignoring case, spaces and underscores."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name).casefold())


def quoted(value: str) -> str:
    return repr(value if len(value) <= 60 else value[:57] + "...")


def format_list(items: Iterable[object], limit: int = 5) -> str:
    words = [str(x) for x in items]
    if len(words) > limit:
        return f"{', '.join(words[:limit])} and {len(words) - limit:,} more"
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def format_lines(lines: np.ndarray) -> str:
    return f"line{'s' * (len(lines) > 1)} {format_list(lines)}"


def check_size(source: str, *, size: int = 0, cells: int = 0) -> None:
    if size > MAX_BYTES or cells > MAX_CELLS:
        raise ValueError(
            f"{source} is past the limit of {MAX_BYTES // 10**6} MB or {MAX_CELLS:,} cells; "
            "split it, or give arrays to the estimators in tilefuse.chainzrule"
        )
