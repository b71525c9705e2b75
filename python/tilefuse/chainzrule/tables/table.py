"""A table as text, and how to read one. Every cell keeps its line, so that a message can point to it."""

import dataclasses
import difflib
import re
import unicodedata
from collections.abc import Iterable

import numpy as np

from tilefuse.utils.checks import check_choice

MOST_BYTES = 256 * 10**6  # of a text file, or of a workbook once unpacked
MOST_CELLS = 10**7


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """What a file cannot always say of itself. None leaves it to the file."""

    header: bool | None = None
    sheet: str | None = None
    encoding: str = "utf-8"
    separator: str | None = None
    decimal: str | None = None
    dates: str | None = None

    def __post_init__(self) -> None:
        if (
            self.separator is not None
            and self.separator != "tab"
            and not re.fullmatch(r'[^\w"\n]', self.separator)
        ):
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
    lines: np.ndarray  # where each row starts, from 1
    lengths: np.ndarray  # the cells that each row had in the file
    separator: str | None  # None for a workbook or a DataFrame
    notes: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Table:
    """The rows of data. `notes` tells whatever was skipped or assumed, here or later."""

    source: str
    names: list[str]  # unique
    titles: list[str] | None  # the header as it stands, if there is one
    cells: np.ndarray  # (rows, columns) of str, stripped
    lines: np.ndarray
    separator: str | None
    reading: Reading
    notes: list[str]
    marks: set[str] | None = None  # the decimal marks that its columns show, once they are needed

    def __len__(self) -> int:
        return len(self.lines)

    def rows(self, chosen: np.ndarray) -> "Table":
        return dataclasses.replace(self, cells=self.cells[chosen], lines=self.lines[chosen])

    def filled_columns(self) -> list[int]:
        return np.flatnonzero((self.cells != "").any(0)).tolist()

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def fault(self, column: int, value: str, problem: str) -> ValueError:
        """An error that points to the first cell of a column that holds `value`."""
        line = self.lines[np.argmax(self.cells[:, column] == value)]
        return ValueError(
            f"{self.source}, line {line}: {quoted(value)} in {quoted(self.names[column])} {problem}"
        )

    def find(self, option: str, wanted: str | int) -> int:
        """A column by its name, else by its position: from 1, or back from -1."""
        if isinstance(wanted, str):
            titles = [
                title or name for title, name in zip(self.titles or self.names, self.names, strict=True)
            ]
            found = [index for index, title in enumerate(titles) if title == wanted.strip()]
            for names in (titles, self.names):
                found = found or [
                    index for index, name in enumerate(names) if name_key(name) == name_key(wanted)
                ]
            if len(found) == 1:
                return found[0]
            if found:
                raise ValueError(
                    f"{option}: columns {listed(str(x + 1) for x in found)} of {self.source} are each called "
                    f"{quoted(wanted)}; give the position of one"
                )
        if not re.fullmatch(r"-?\d+", str(wanted)):
            raise ValueError(
                f"{option}: {self.source} has no column {quoted(str(wanted))}. {self.advice(str(wanted))}"
            )
        position, width = int(wanted), len(self.names)
        if not 1 <= abs(position) <= width:
            raise ValueError(
                f"{option}: {self.source} has columns 1 to {width} (-1 is the last); got {position}"
            )
        if position < 0 and self.titles is None:  # a last separator makes no column
            width = max([-position, *(x + 1 for x in self.filled_columns())])
        return position - 1 if position > 0 else width + position

    def advice(self, name: str) -> str:
        """What to tell someone who looked for this column in vain."""
        if len(self.names) == 1:
            return f"It reads as one column, {quoted(self.names[0])}; if that is wrong, give --separator"
        if self.titles is None:
            return f"It reads as having no header: give a position from 1 to {len(self.names)}, or --header"
        close = difflib.get_close_matches(name, self.names, 1, 0.75)
        return (
            f"Did you mean {quoted(close[0])}?" if close else f"It has {listed(map(quoted, self.names), 12)}"
        )


def name_key(name: str) -> str:
    """Names that differ in case, spaces or underscores alone are the same."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name).casefold())


def quoted(value: str) -> str:
    return repr(value if len(value) <= 60 else value[:57] + "...")


def listed(items: Iterable[object], most: int = 5) -> str:
    words = [str(x) for x in items]
    if len(words) > most:
        return f"{', '.join(words[:most])} and {len(words) - most:,} more"
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def on_lines(lines: np.ndarray) -> str:
    return f"line{'s' * (len(lines) > 1)} {listed(lines)}"


def check_size(source: str, *, size: int = 0, cells: int = 0) -> None:
    if size > MOST_BYTES or cells > MOST_CELLS:
        raise ValueError(
            f"{source} is past the limit of {MOST_BYTES // 10**6} MB or {MOST_CELLS:,} cells; "
            "split it, or give arrays to the estimators in tilefuse.chainzrule"
        )
