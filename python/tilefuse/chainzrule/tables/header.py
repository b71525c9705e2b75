"""Finds a table's first row below any title lines, and decides whether that row is a header."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence

import numpy as np

from tilefuse.chainzrule.tables.dates import is_date
from tilefuse.chainzrule.tables.numbers import is_missing, is_number, parse
from tilefuse.chainzrule.tables.table import Grid, name_key, quoted

_MAX_START_ROW = 30  # the table must start within this many rows
_SAMPLE_ROWS = 500


@dataclasses.dataclass(frozen=True)
class HeaderHints:
    """What the caller knows about the table: likely column names, and a predicate for data rows."""

    names: Collection[str] = ()
    is_data: Callable[[Sequence[str]], bool] = lambda row: False
    single_column: str | None = None  # the column's name, if the model needs only one


def is_numeric(cell: str) -> bool:
    """Whether the cell is a number or a date."""
    return is_number(cell) or is_date(cell)


def numeric_columns(rows: np.ndarray) -> np.ndarray:
    """A (columns,) mask of the columns that hold mostly numbers or dates."""
    sample = rows[:: max(1, len(rows) // 25)]
    present = [[x for x in cells if not is_missing(x)] for cells in sample.T]
    return np.array(
        [2 * sum(bool(parse(x)) or is_date(x) for x in cells) > len(cells) for cells in present], bool
    )


def find_start(grid: Grid, header: bool | None, hints: HeaderHints) -> tuple[int, bool]:
    """Returns the index of the table's first row, and whether that row is a header."""
    rows = grid.cells[:_SAMPLE_ROWS]
    keys = {name_key(x) for x in hints.names}
    hits = [len(keys & {name_key(x.removeprefix("# ")) for x in row}) for row in rows[:_MAX_START_ROW]]
    if header is not False and max(hits) > max(1, len(keys) / 2):
        return int(np.argmax(hits)), True
    filled = (rows != "").sum(1)
    median_filled = np.sort(filled)[len(filled) // 2]
    start = next((i for i in range(min(_MAX_START_ROW, len(rows))) if filled[i] > median_filled / 2), 0)
    if header is not False:
        start = _fullest_heading(rows, start)
        if header or _is_header(grid, start, keys, hints):
            return start, True
    # With no header, a sparse row is a title only if it cannot be data.
    numeric, width = numeric_columns(rows[start:]), grid.lengths[start]
    for index in range(start):
        words = any(not is_missing(x) and not is_numeric(x) for x in rows[index, numeric])
        if not words and (grid.lengths[index] >= width or is_numeric(rows[index, 0])):
            return index, False
    return start, False


def _fullest_heading(rows: np.ndarray, start: int) -> int:
    """The header candidate with the most distinct names, skipping "Exported:" lines and group labels."""
    numeric = numeric_columns(rows[start + 1 :])
    best = start
    for index in range(start, min(_MAX_START_ROW, len(rows) - 1)):
        values = [is_numeric(x) for x in rows[index, numeric] if not is_missing(x)]
        if values and all(values) and 2 * len(values) > numeric.sum() and not rows[index, 0].endswith(":"):
            break
        if values and not any(values) and len(set(rows[index]) - {""}) > len(set(rows[best]) - {""}):
            best = index
    return best


def _is_header(grid: Grid, start: int, keys: set[str], hints: HeaderHints) -> bool:
    first, below = grid.cells[start], grid.cells[start + 1 : start + _SAMPLE_ROWS]
    named = any(name_key(x) in keys and not is_number(x) for x in first)

    def ambiguity_error(reason: str) -> ValueError:
        return ValueError(
            f"{grid.source}, line {grid.lines[start]} may be a header or data: {reason}; "
            "give --header or --no-header"
        )

    numeric = numeric_columns(below) if len(below) else np.array([is_numeric(x) for x in first])
    values = [x for x in first[numeric] if parse(x) or is_date(x)]
    words = [x for x in first[numeric] if x not in values and not is_missing(x)]
    prose = len(below) > 0 and any(map(_is_prose, first[~numeric], below.T[~numeric]))
    if words and (named or not (values or (prose and len(words) == 1))):
        return True
    if words:
        raise ambiguity_error(
            f"it has {quoted(words[0])} above numbers, but is otherwise like the rows below"
        )
    # In a categorical column, a value recurs in the rows below but the column's name does not.
    below = below[(below != first).any(1)] if named else below
    categories = [(x, list(cells)) for x, cells in zip(first[~numeric], below.T[~numeric], strict=True) if x]
    recurs = any(x in cells for x, cells in categories)
    unseen = [x for x, cells in categories if x not in cells and 0 < 5 * len(set(cells)) <= len(cells)]
    if named and not any(x in cells for x, cells in categories if name_key(x) in keys):
        return True
    counts_up = len(first) > 1 and list(first) == [str(x) for x in range(len(first))]
    if len(below) and counts_up and not numeric.all():
        return True  # pandas' default labels 0, 1, 2, ..., with at least one above a text column
    if values:
        if _are_column_labels(values, below[:, numeric]):
            raise ambiguity_error(f"its numbers count up from {values[0]}")
        if unseen and len(unseen) == len(categories) and not hints.is_data(list(first)):
            raise ambiguity_error(
                f"it has numbers, but {quoted(unseen[0])} is not among the categories below"
            )
        return False
    if recurs or (prose and numeric.any()) or hints.is_data(list(first)) or not len(below):
        return False
    if unseen:
        return True
    separator_hint = " (it reads as one column; if that is wrong, give --separator)" * (len(first) == 1)
    raise ambiguity_error(
        f"nothing distinguishes {quoted(max(first, key=len))} from the cells below it{separator_hint}"
    )


def _is_prose(cell: str, below: np.ndarray) -> bool:
    """Whether `cell` is a sentence, in a column of mostly distinct sentences."""
    return len(cell.split()) > 3 and 2 * len({x for x in below if len(x.split()) > 3}) > len(below)


def _are_column_labels(values: list[str], below: np.ndarray) -> bool:
    """Whether `values` are consecutive years or 0, 1, 2, ..., while no row below is consecutive."""

    def is_consecutive(cells: Sequence[str]) -> bool:
        whole = all(x.isdecimal() and len(x) < 5 for x in cells)
        return whole and all(int(b) == int(a) + 1 for a, b in itertools.pairwise(cells))

    likely = (values[0] == "0" and len(values) > 2) or (len(values[0]) == 4 and len(values) > 1)
    return (
        likely and is_consecutive(values) and len(below) > 0 and not any(is_consecutive(row) for row in below)
    )
