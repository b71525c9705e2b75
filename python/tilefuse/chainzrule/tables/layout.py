"""Selects the data rows, skipping blanks, comments, repeated headers, footnotes and totals."""

import re

import numpy as np
import pandas as pd

from tilefuse.chainzrule.tables.header import is_numeric, numeric_columns
from tilefuse.chainzrule.tables.numbers import is_missing, parse
from tilefuse.chainzrule.tables.table import Grid, format_lines, quoted

_TOTAL = re.compile(r"(?:(?:grand|sub)[ -]?)?totals?|sum|summe|gesamt|totale?|totaal|suma|合計|合计", re.I)
_STATISTIC = re.compile(rf"(?:{_TOTAL.pattern}|average|mean|median|count)\b.{{0,20}}|min|max", re.I)
_SUMMARY = re.compile(rf"{_STATISTIC.pattern}|(?:min|max)\b.{{0,20}}", re.I)
_FOOTER_ROWS = 10  # rows at the end that may be notes or summaries


def drop_blanks(grid: Grid) -> None:
    """Drops empty rows and comments in place. A comment starts with "#" and is not as wide as the table."""
    filled = (grid.cells != "").sum(1)
    if not filled.any():
        raise ValueError(f"{grid.source} is empty")
    usual_length = np.bincount(grid.lengths[filled > 0]).argmax()
    marked = np.array([x.startswith("#") and not is_missing(x) for x in grid.cells[:, 0]])
    spaced = np.array([x.startswith(("# ", "##")) for x in grid.cells[:, 0]])
    narrow = np.where(spaced, (grid.lengths != usual_length) | (filled == 1), grid.lengths == 1)
    comments = marked & (usual_length > 1) & narrow
    if comments.any():
        grid.notes.append(f"Skipped the comments on {format_lines(grid.lines[comments])}.")
    kept = (filled > 0) & ~comments
    if not kept.any():
        raise ValueError(f"{grid.source} has no rows of data")
    first, last = np.flatnonzero(kept)[[0, -1]]
    if len(blank := grid.lines[first:last][filled[first:last] == 0]):
        grid.notes.append(f"Skipped the empty {format_lines(blank)}.")
    grid.cells, grid.lines, grid.lengths = grid.cells[kept], grid.lines[kept], grid.lengths[kept]


def align_row_names(grid: Grid) -> None:
    """R writes no title above its row names. Moves such a header one cell to the right, in place."""
    names, header, width = grid.cells[1:, 0], grid.cells[0], grid.lengths[0]
    if width < 2 or not len(names) or (grid.lengths[1:] != width + 1).any() or any(map(is_numeric, header)):
        return
    counts = all(map(str.isdecimal, names)) and names[0] == "1"
    distinct = len(set(names)) == len(names) and (counts or not any(map(is_numeric, names)))
    if distinct and any(grid.cells[1:, width]) and any(map(is_numeric, grid.cells[1])):
        grid.cells[0], grid.lengths[0] = np.roll(header, 1), width + 1
        grid.notes.append("The header is one cell short, so the first column is taken for R's row names.")


def data_rows(grid: Grid, start: int, has_header: bool) -> np.ndarray:
    """Returns the indices of the data rows. Raises if a row has too many or too few cells."""
    rows = np.arange(start + has_header, len(grid.cells))

    def skip(mask: np.ndarray, what: str) -> np.ndarray:
        if mask.any():
            grid.notes.append(f"Skipped {what} on {format_lines(grid.lines[rows[mask]])}.")
        return rows[~mask]

    if has_header:
        rows = skip((grid.cells[rows] == grid.cells[start]).all(1), "the header again")
    if len(rows) > 2:
        numeric = numeric_columns(grid.cells[rows])
        rows = skip(_footnotes(grid, rows, numeric), "the notes")
        rows = skip(_totals(grid.cells[rows], numeric), "the totals")
    if len(rows) and grid.separator is not None:
        _check_lengths(grid, rows, start if has_header else None)
    return rows


def _footnotes(grid: Grid, rows: np.ndarray, numeric: np.ndarray) -> np.ndarray:
    """A mask of trailing one-cell rows, such as "Source: ...", that cannot be data with missing cells."""
    found = np.zeros(len(rows), bool)
    width = (grid.cells[rows[: len(rows) // 2 + 1]] != "").any(0).sum()
    for index in range(len(rows) - 1, max(1, len(rows) - _FOOTER_ROWS), -1):
        row = rows[index]
        column, *others = np.flatnonzero(grid.cells[row] != "")
        cell = grid.cells[row, column]
        is_value = is_numeric(cell) or is_missing(cell) or cell in grid.cells[rows[:index], column]
        if others or width < 2 or is_value:
            break
        after_blank_line = grid.lines[row] > grid.lines[row - 1] + 1
        short = grid.lengths[row] < grid.lengths[rows[0]]
        labelled = re.match(r"(?:sources?|notes?)\b|\*|©", cell, re.I)
        if numeric[column] or labelled or (width > 2 and (short or after_blank_line)):
            found[index:] = True
    return found


def _totals(cells: np.ndarray, numeric: np.ndarray) -> np.ndarray:
    """A mask of rows labelled as totals and not shaped like data, and of a last row that sums the others."""
    found = np.zeros(len(cells), bool)
    if not numeric.any():
        return found
    filled = cells != ""
    leading = filled.argmax(1)
    codes, labels = pd.factorize(cells[np.arange(len(cells)), leading])
    has_summary_label = np.array([bool(_SUMMARY.fullmatch(x)) for x in labels])[codes]
    always_filled = filled[~has_summary_label].all(0)
    last_data = np.flatnonzero(~has_summary_label).max(initial=-1)
    for index in np.flatnonzero(has_summary_label):
        label, in_footer = labels[codes[index]], index >= len(cells) - _FOOTER_ROWS
        total = bool(_TOTAL.fullmatch(label.rstrip(": ")))
        if numeric[leading[index]]:
            found[index] = total or in_footer
        elif total or in_footer:
            # "Max" and "Min Li" may be names, so they count as statistics only below the last data row.
            summary = total or (index > last_data and _STATISTIC.fullmatch(label.rstrip(":. ")) is not None)
            unique_summary = in_footer and summary and (codes == codes[index]).sum() == 1
            more_text = (~numeric & filled[index])[leading[index] + 1 :].any()
            blank = (always_filled & ~filled[index]).any() and not more_text
            found[index] = (blank and (total or unique_summary)) or (
                total and unique_summary and index == len(cells) - 1
            )
    rest = np.flatnonzero(~found)
    if len(rest) > 5 and _is_sum_row(cells[rest[-1], numeric], cells[rest[:-1]][:, numeric]):
        found[rest[-1]] = True
    return found


def _is_sum_row(row: np.ndarray, above: np.ndarray) -> bool:
    """Whether most numbers in `row` are the sums of their columns in `above`, under either decimal mark."""

    def values(cells: np.ndarray, mark: int) -> np.ndarray:
        return np.array([(parse(x) or (0, 0))[mark] or 0 for x in cells], float)

    def adds_up(column: int, mark: int) -> bool:
        total = values(row[column : column + 1], mark)[0]
        if abs(total) <= np.abs(values(above[:100, column], mark)).max():  # the usual case: exit early
            return False
        parts = values(above[:, column], mark)
        return bool(np.count_nonzero(parts) >= 5 and abs(parts.sum() - total) <= 1e-4 * abs(total))

    numbers = [column for column, cell in enumerate(row) if parse(cell)]
    return 2 * sum(adds_up(x, 0) or adds_up(x, 1) for x in numbers) > len(numbers)


def _check_lengths(grid: Grid, rows: np.ndarray, header: int | None) -> None:
    """Raises on a row with too many or too few cells, whose values would land in the wrong columns."""
    extents = grid.cells.shape[1] - (grid.cells != "")[:, ::-1].argmax(1)
    lengths = grid.lengths[rows]
    usual_length = np.bincount(lengths).argmax()
    if header is None:
        width, reference = extents[rows[lengths == usual_length]].max(), "most rows have"
    else:
        width, reference = extents[header], "the header has"
        usual_length = min(usual_length, grid.lengths[header])
    long, short = (extents[rows] > width) & (lengths > usual_length), lengths < width
    if (long | short).any():
        index = (long | short).argmax()
        row, count, separator = rows[index], int(lengths[index]), repr(grid.separator)
        hint = (
            f"put quotes round any cell that holds a {separator}"
            if long[index]
            else f"write a {separator} for each empty cell"
        )
        shown = quoted(str(grid.separator).join(grid.cells[row, :count]))
        raise ValueError(
            f"{grid.source}, line {grid.lines[row]} has {count} cell{'s' * (count != 1)} "
            f"and {reference} {width}: {shown}; correct or remove the line, or {hint}"
        )
