"""Infers each column's kind, and converts the cells to the estimator's inputs."""

import dataclasses
import unicodedata
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd

from tilefuse.chainzrule.tables.categories import category_keys, match_keys, spellings
from tilefuse.chainzrule.tables.dates import read_dates
from tilefuse.chainzrule.tables.kinds import infer_kind
from tilefuse.chainzrule.tables.numbers import BLANKS, read_numbers, unit_key
from tilefuse.chainzrule.tables.table import Table, format_lines, format_list, quoted

Embed = Callable[[list[str]], np.ndarray]
OPTIONS = {
    "number": "--number",
    "date": "--date",
    "category": "--category",
    "text": "--text",
    "ignored": "--ignore",
}
_FIX_CELL = "correct or empty the cell"


@dataclasses.dataclass
class Column:
    """A training column. Saved models store these fields by name."""

    name: str
    position: int  # from 0, in the training table
    kind: str
    remark: str = ""  # a description for the report
    missing: int = 0
    unit: str = ""
    # Used to detect misread or out-of-range columns at prediction. The estimator never sees them.
    span: Sequence[float] = ()  # (min, mean absolute value, max)
    levels: Sequence[str] = ()  # the category keys
    notation: str = ""  # see `Table.notations`


def infer_columns(table: Table, target: int, overrides: Mapping[int, str]) -> list[Column]:
    """Describes every column except the target and those with neither a name nor a value."""
    columns, filled = [], set(table.filled_columns())
    for position, name in enumerate(table.names):
        cells, title = table.cells[:, position], table.titles and table.titles[position]
        if position == target or not (title or position in filled):
            continue
        if position in overrides:
            kind, remark = overrides[position], "as asked"
        elif title == "":
            kind, remark = "ignored", "has no name"
        elif (cells == table.cells[:, target]).all():
            kind, remark = "ignored", "a copy of the target"
        else:
            kind, remark = infer_kind(name, cells)
        if kind == "ignored" and remark in ("an identifier", "counts the rows", "has no name"):
            table.note(f"Ignored {quoted(name)} ({remark}); --number, --category or --text keeps it.")
        elif kind != "ignored" and remark and position not in overrides:
            kinds = "dates" if kind == "date" else "categories"
            table.note(f"Read {quoted(name)} as {kinds}: {remark}. --number reads it as numbers.")
        columns.append(Column(name, position, kind, remark))
        _fill_statistics(table, columns[-1])
    if all(x.kind == "ignored" for x in columns):
        reasons = format_list(f"{quoted(x.name)} is ignored ({x.remark})" for x in columns)
        reasons = reasons or "it has only the target"
        raise ValueError(
            f"{table.source} has no column to learn from: {reasons}; see --text, --category and --number"
        )
    return columns


def _fill_statistics(table: Table, column: Column) -> None:
    cells = table.cells[:, column.position]
    if column.kind in ("number", "date"):
        hint = f"{_FIX_CELL}, or give the column to --category, --text or --ignore"
        values, column.unit = _read_values(table, column.position, column, hint)
        known = values[~np.isnan(values)]
        if not len(known):
            raise ValueError(f"{table.source}: {quoted(column.name)} has no values; give it to --ignore")
        column.missing, column.notation = len(values) - len(known), table.notations.get(column.position, "")
        column.span = [float(x) for x in (known.min(), (np.abs(known) / len(known)).sum(), known.max())]
        ends = [f"{x:,.6g}" if column.kind == "number" else _format_date(x) for x in column.span[::2]]
        unit = {"": "", "%": ", from percentages"}.get(column.unit, f" {column.unit}")
        column.remark = " to ".join(ends) + unit
        if column.span[0] in (-99, -999, -9999) and (known[known > column.span[0]] >= 0).all():
            table.note(
                f"In {quoted(column.name)}, {column.span[0]:g} is taken as a number; "
                "empty those cells if it means no value."
            )
    elif column.kind != "ignored":
        column.missing = int((category_keys(cells) == "").sum())
    if column.kind == "category":
        spelling = spellings(table, column.position)
        column.levels, column.remark = list(spelling), format_list(map(quoted, spelling.values()), 4)


def inputs(table: Table, columns: Sequence[Column], positions: Sequence[int], embed: Embed) -> pd.DataFrame:
    """Builds the estimator's `X`. Each row is converted on its own, so nothing leaks across a later split."""
    parts, texts = [], []
    for column, position in zip(columns, positions, strict=True):
        name, cells = _input_name(column), table.cells[:, position]
        if column.kind == "category":
            keys = match_keys(cells, column.levels)
            _note_unseen(table, column, cells, keys)
            _note_missing(table, column, keys == "")
            parts.append(pd.DataFrame({name: pd.Categorical(pd.Series(keys).mask(keys == ""))}))
        elif column.kind == "text":
            texts.append((name, [_clean_text(x) for x in cells]))
            _note_missing(table, column, np.array(texts[-1][1], object) == "")
        else:
            table.notations[position] = column.notation
            values, unit = _read_values(table, position, column, _FIX_CELL)
            check_unit(table, position, values, unit, column)
            _note_out_of_range(table, column, values)
            _note_missing(table, column, np.isnan(values))
            parts.append(
                pd.DataFrame({name: values} if column.kind == "number" else _date_features(name, values))
            )
    # Embedding is slow, so it runs last, after any error in the other columns has been raised.
    parts += [pd.DataFrame(embed(cells)).add_prefix(f"{name} ") for name, cells in texts]
    return pd.concat(parts, axis=1)


def input_indices(X: pd.DataFrame, column: Column) -> np.ndarray:
    """Returns the indices in `X`, the result of `inputs`, of the inputs that come from `column`."""
    return np.flatnonzero(X.columns.str.startswith(f"{column.position + 1} "))


def embedding_columns(X: pd.DataFrame, columns: Sequence[Column]) -> list[list[int]]:
    return [input_indices(X, x).tolist() for x in columns if x.kind == "text"]


def check_unit(table: Table, position: int, values: np.ndarray, unit: str, column: Column) -> None:
    """Raises if the unit differs from the training column's.

    A bare number may match a percentage as 0.05 or as 5, so in that case the magnitudes are compared.
    """
    if unit == unit_key(column.unit) or not np.nansum(np.abs(values)):
        return
    ratio = np.nanmean(np.abs(values)) / (column.span[1] or np.inf)
    if (unit and column.unit) or (unit == "%" and ratio < 0.1) or (column.unit == "%" and ratio > 10):
        trained = f"was in {quoted(column.unit)}" if column.unit else "had no unit"
        cell = table.cells[np.nanargmax(np.abs(values)), position]
        raise table.cell_error(
            position, cell, f"is unlike the training column, which {trained}; use the same unit"
        )


def _input_name(column: Column) -> str:
    """Prefixes the position, so that the inputs of different columns never share a name."""
    return f"{column.position + 1} {column.name}"


def _read_values(table: Table, position: int, column: Column, hint: str) -> tuple[np.ndarray, str]:
    if column.kind == "date":
        return read_dates(table, position, hint), ""
    return read_numbers(table, position, hint, column.span[1] if column.span else 0)


def _clean_text(cell: str) -> str:
    return "" if cell.casefold() in BLANKS else " ".join(unicodedata.normalize("NFC", cell).split())


def _date_features(name: str, days: np.ndarray) -> dict[str, np.ndarray]:
    """The date in days, plus the sine and cosine of its phase in the year, the week and the day."""
    phases = {"year": days / 365.2425, "week": np.floor(days) / 7, "day": days}
    waves = {
        f"{name} {cycle} {f.__name__}": f(2 * np.pi * (x % 1))
        for cycle, x in phases.items()
        for f in (np.sin, np.cos)
    }
    # Rounded, or float noise in a constant feature would be standardised to unit variance.
    return {name: days} | {key: x.round(6) for key, x in waves.items()}


def _format_date(days: float) -> str:
    return str(np.datetime64(round(days * 1440), "m")).removeprefix("1970-01-01T").removesuffix("T00:00")


def _note_unseen(table: Table, column: Column, cells: np.ndarray, keys: np.ndarray) -> None:
    unseen = ~pd.Index(keys).isin(["", *column.levels])
    if unseen.any():
        values = format_list(map(quoted, pd.unique(cells[unseen])), 3)
        table.note(
            f"Training never saw {values} in {quoted(column.name)} ({format_lines(table.lines[unseen])}); "
            "such a value counts as none of the categories."
        )


def _note_out_of_range(table: Table, column: Column, values: np.ndarray) -> None:
    low, _, high = column.span
    if (far := (values < low - (high - low) / 10) | (values > high + (high - low) / 10)).any():
        where = format_lines(table.lines[far])
        table.note(
            f"{quoted(column.name)} is outside its training range, {column.remark}, on {where}; "
            "predictions level off there."
        )


def _note_missing(table: Table, column: Column, missing: np.ndarray) -> None:
    if missing.any() and not column.missing:
        where = format_lines(table.lines[missing])
        table.note(f"{quoted(column.name)} always had a value in training, and has none on {where}.")
