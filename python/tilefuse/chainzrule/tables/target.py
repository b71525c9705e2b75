"""The column to predict: its task, its classes, and its values."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tilefuse.chainzrule.tables.categories import keys_of, known_keys, spellings
from tilefuse.chainzrule.tables.columns import Column, check_unit
from tilefuse.chainzrule.tables.kinds import FEW, written_kind
from tilefuse.chainzrule.tables.numbers import MISSING, is_missing, read_numbers
from tilefuse.chainzrule.tables.table import Table, listed, on_lines, quoted
from tilefuse.utils.checks import check_choice

TASKS = ("classification", "regression", "ordinal")
MOST_CLASSES = 1000
_LEAST_ROWS = 10


@dataclasses.dataclass
class Target(Column):
    """Its `kind` is the task. `levels` are the classes' keys, lowest first, and `classes` their spellings."""

    classes: Sequence[str] = ()

    def read(self, table: Table, position: int) -> np.ndarray:
        """Values, or indices into `classes` with -1 for another class. NaN where there is none."""
        if self.kind == "regression":
            values, unit = read_numbers(table, position, "correct or empty the cell")
            check_unit(table, position, values, unit, self)
            return values
        keys = known_keys(table.cells[:, position], self.levels)
        codes = pd.Index(self.levels).get_indexer(keys)
        return np.where((codes < 0) & np.array([is_missing(x) for x in keys]), np.nan, codes)


def learn_target(table: Table, position: int, task: str | None, order: Sequence[str]) -> tuple[Target, Table]:
    """The target, and the table without the rows that lack it."""
    if task is not None:
        check_choice("--task", task, TASKS)
    if order and task not in (None, "ordinal"):
        raise ValueError(f"--order is for --task ordinal; got --task {task}")
    name, cells = table.names[position], table.cells[:, position]
    written = written_kind(cells)
    if written == "date" and task is None and not order:
        raise ValueError(
            f"--target: {quoted(name)} holds dates; to take each as a class, give --task classification"
        )
    values, unit = None, ""
    if task == "regression" or (written == "number" and not order):
        try:
            fix = "correct or empty the cell, or give --task classification if it is a class"
            values, unit = read_numbers(table, position, fix)
        except ValueError:
            if task in (None, "regression"):
                raise
    absent = np.isnan(values) if values is not None else keys_of(cells) == ""
    if absent.any():
        table.note(f"Left out {on_lines(table.lines[absent])}, with no {quoted(name)}.")
    table, values = table.rows(~absent), None if values is None else values[~absent]
    if len(table) < _LEAST_ROWS:
        raise ValueError(
            f"{table.source} has {len(table)} rows with a {quoted(name)}; fitting needs {_LEAST_ROWS}"
        )
    if len(set(keys_of(cells[~absent]) if values is None else values)) < 2:
        raise ValueError(
            f"--target: {quoted(name)} is always {quoted(cells[~absent][0])}, so there is nothing to learn"
        )
    target = Target(
        name, position, task or ("ordinal" if order else _task_of(values)), missing=int(absent.sum())
    )
    if target.kind == "regression":
        assert values is not None
        target.unit, target.span = (
            unit,
            [float(x) for x in (values.min(), np.abs(values).mean(), values.max())],
        )
        target.remark = f"{values.min():,.6g} to {values.max():,.6g}"
    else:
        _learn_classes(table, target, values, order)
    return target, table


def _task_of(values: np.ndarray | None) -> str:
    """Words are classes, and so are two values, and a few whole numbers that each recur."""
    if values is None:
        return "classification"
    distinct = len(np.unique(values))
    few = distinct <= min(FEW, len(values) / 4) and (values % 1 == 0).all()
    return "classification" if distinct == 2 or few else "regression"


def _learn_classes(table: Table, target: Target, values: np.ndarray | None, order: Sequence[str]) -> None:
    spelt, name = spellings(table, target.position), quoted(target.name)
    keys = keys_of(table.cells[:, target.position])
    if len(spelt) > min(MOST_CLASSES, len(table) / 2):
        raise ValueError(
            f"--target: {name} has {len(spelt):,} different values in {len(table):,} rows, "
            "too many for classes; check the column, or give --task regression"
        )
    if order:
        target.levels = _ordered(table, target, spelt, order)
    elif values is not None:
        target.levels = list(dict.fromkeys(keys[values.argsort(kind="stable")]))
    elif target.kind == "ordinal":
        raise ValueError(
            f"--task ordinal needs --order, lowest first, of {listed(map(quoted, spelt.values()), 12)}"
        )
    else:
        target.levels = list(spelt)
    target.classes = [spelt[key] for key in target.levels]
    target.remark = listed(map(quoted, target.classes), 8)
    for key, count in pd.Series(keys).value_counts().tail(3).items():
        if count == 1:
            table.note(f"The class {quoted(spelt[key])} has only {on_lines(table.lines[keys == key])}.")
    if doubtful := [quoted(spelt[key]) for key in spelt if key.casefold() in MISSING]:
        table.note(f"Took {listed(doubtful)} in {name} as a class; empty those cells if it means no value.")


def _ordered(table: Table, target: Target, spelt: dict[str, str], order: Sequence[str]) -> list[str]:
    if len(order) == 1:
        order = order[0].split(",")
    keys = known_keys(np.array(order, object), list(spelt)).tolist()
    if len(set(keys)) < len(keys):
        raise ValueError(f"--order must name each class once; got {listed(map(quoted, order), 12)}")
    for key, cell in spelt.items():
        if key not in keys:
            raise table.fault(target.position, cell, "is not in --order; add it there, or correct the cell")
    if unused := [quoted(x) for x, key in zip(order, keys, strict=True) if key not in spelt]:
        table.note(f"No row has {listed(unused)} of --order, so the model cannot predict it.")
    return [key for key in keys if key in spelt]
