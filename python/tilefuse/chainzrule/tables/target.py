"""The column to predict: its task, its classes, and its values."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tilefuse.chainzrule.tables.categories import category_keys, match_keys, spellings
from tilefuse.chainzrule.tables.columns import Column, check_unit
from tilefuse.chainzrule.tables.kinds import FEW_VALUES, numeric_kind
from tilefuse.chainzrule.tables.numbers import MISSING, is_missing, read_numbers
from tilefuse.chainzrule.tables.table import Table, format_lines, format_list, quoted
from tilefuse.utils.checks import check_choice

TASKS = ("classification", "regression", "ordinal")
MAX_CLASSES = 1000
_MIN_ROWS = 10


@dataclasses.dataclass
class Target(Column):
    """The target column. `kind` is the task, `levels` the class keys in order, `classes` their spellings."""

    classes: Sequence[str] = ()

    def read(self, table: Table, position: int) -> np.ndarray:
        """Returns regression values, or indices into `classes` (-1 if unseen). Missing cells are NaN."""
        if self.kind == "regression":
            values, unit = read_numbers(table, position, "correct or empty the cell")
            check_unit(table, position, values, unit, self)
            return values
        keys = match_keys(table.cells[:, position], self.levels)
        codes = pd.Index(self.levels).get_indexer(keys)
        return np.where((codes < 0) & np.array([is_missing(x) for x in keys]), np.nan, codes)


def infer_target(table: Table, position: int, task: str | None, order: Sequence[str]) -> tuple[Target, Table]:
    """Returns the target, and the table without the rows where it is missing."""
    if task is not None:
        check_choice("--task", task, TASKS)
    if order and task not in (None, "ordinal"):
        raise ValueError(f"--order is for --task ordinal; got --task {task}")
    name, cells = table.names[position], table.cells[:, position]
    cell_kind = numeric_kind(cells)
    if cell_kind == "date" and task is None and not order:
        raise ValueError(
            f"--target: {quoted(name)} holds dates; to take each as a class, give --task classification"
        )
    values, unit = None, ""
    if task == "regression" or (cell_kind == "number" and not order):
        try:
            hint = "correct or empty the cell, or give --task classification if it is a class"
            values, unit = read_numbers(table, position, hint)
        except ValueError:
            if task in (None, "regression"):
                raise
    no_target = np.isnan(values) if values is not None else category_keys(cells) == ""
    if no_target.any():
        table.note(f"Left out {format_lines(table.lines[no_target])}, with no {quoted(name)}.")
    table, values = table.rows(~no_target), None if values is None else values[~no_target]
    if len(table) < _MIN_ROWS:
        raise ValueError(
            f"{table.source} has {len(table)} rows with a {quoted(name)}; fitting needs {_MIN_ROWS}"
        )
    if len(set(category_keys(cells[~no_target]) if values is None else values)) < 2:
        raise ValueError(
            f"--target: {quoted(name)} is always {quoted(cells[~no_target][0])}, so there is nothing to learn"
        )
    target = Target(
        name, position, task or ("ordinal" if order else _infer_task(values)), missing=int(no_target.sum())
    )
    if target.kind == "regression":
        assert values is not None
        target.unit = unit
        target.span = [float(x) for x in (values.min(), np.abs(values).mean(), values.max())]
        target.remark = f"{values.min():,.6g} to {values.max():,.6g}"
    else:
        _fill_classes(table, target, values, order)
    return target, table


def _infer_task(values: np.ndarray | None) -> str:
    """Classification for text, for two distinct values, or for a few recurring integers. Else regression."""
    if values is None:
        return "classification"
    distinct = len(np.unique(values))
    few = distinct <= min(FEW_VALUES, len(values) / 4) and (values % 1 == 0).all()
    return "classification" if distinct == 2 or few else "regression"


def _fill_classes(table: Table, target: Target, values: np.ndarray | None, order: Sequence[str]) -> None:
    spelling, name = spellings(table, target.position), quoted(target.name)
    keys = category_keys(table.cells[:, target.position])
    if len(spelling) > min(MAX_CLASSES, len(table) / 2):
        raise ValueError(
            f"--target: {name} has {len(spelling):,} different values in {len(table):,} rows, "
            "too many for classes; check the column, or give --task regression"
        )
    if order:
        target.levels = _ordered_levels(table, target, spelling, order)
    elif values is not None:
        target.levels = list(dict.fromkeys(keys[values.argsort(kind="stable")]))
    elif target.kind == "ordinal":
        classes = format_list(map(quoted, spelling.values()), 12)
        raise ValueError(f"--task ordinal needs --order, lowest first, of {classes}")
    else:
        target.levels = list(spelling)
    target.classes = [spelling[key] for key in target.levels]
    target.remark = format_list(map(quoted, target.classes), 8)
    for key, count in pd.Series(keys).value_counts().tail(3).items():
        if count == 1:
            table.note(
                f"The class {quoted(spelling[key])} has only {format_lines(table.lines[keys == key])}."
            )
    if ambiguous := [quoted(spelling[key]) for key in spelling if key.casefold() in MISSING]:
        table.note(
            f"Took {format_list(ambiguous)} in {name} as a class; empty those cells if it means no value."
        )


def _ordered_levels(
    table: Table, target: Target, spelling: dict[str, str], order: Sequence[str]
) -> list[str]:
    if len(order) == 1:
        order = order[0].split(",")
    keys = match_keys(np.array(order, object), list(spelling)).tolist()
    if len(set(keys)) < len(keys):
        raise ValueError(f"--order must name each class once; got {format_list(map(quoted, order), 12)}")
    for key, cell in spelling.items():
        if key not in keys:
            raise table.cell_error(
                target.position, cell, "is not in --order; add it there, or correct the cell"
            )
    if unused := [quoted(x) for x, key in zip(order, keys, strict=True) if key not in spelling]:
        table.note(f"No row has {format_list(unused)} of --order, so the model cannot predict it.")
    return [key for key in keys if key in spelling]
