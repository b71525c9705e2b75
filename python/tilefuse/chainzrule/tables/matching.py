"""Finds a model's columns in a new table: by name if both tables have a header, otherwise by position."""

import collections
from collections.abc import Sequence

from tilefuse.chainzrule.tables.categories import category_key
from tilefuse.chainzrule.tables.columns import Column
from tilefuse.chainzrule.tables.header import HeaderHints
from tilefuse.chainzrule.tables.table import Table, format_list, name_key, quoted
from tilefuse.chainzrule.tables.target import Target


def header_hints(columns: Sequence[Column], has_header: bool) -> HeaderHints:
    """Builds the reader's hints from the training columns. In this module `columns` includes the target."""
    levels = {level for column in columns for level in column.levels}
    has_text = any(column.kind == "text" for column in columns)

    def is_data(row: Sequence[str]) -> bool:
        return any(category_key(x) in levels or (has_text and len(x.split()) > 2) for x in row)

    used = [x.name for x in columns if x.kind != "ignored" and not isinstance(x, Target)]
    return HeaderHints(
        [x.name for x in columns] if has_header else (), is_data, used[0] if len(used) == 1 else None
    )


def match(
    table: Table, columns: Sequence[Column], target: Target, has_header: bool
) -> tuple[list[int], int | None]:
    """Returns the positions of the used columns, and that of the target (None if it is absent)."""
    used = [x for x in columns if x.kind != "ignored" and x is not target]
    if has_header and table.titles is not None:
        found = _by_name(table, columns, [*used, target])
        if absent := [x.name for x in used if x.position not in found]:
            known = {name_key(x.name) for x in columns}
            unknown = [quoted(x) for x in table.names if name_key(x) not in known]
            hint = (
                f"It has {format_list(unknown)}, which training did not have"
                if unknown
                else "Add it, empty if need be"
            )
            hint = table.missing_column_hint(absent[0]) if len(table.names) == 1 else hint
            raise ValueError(
                f"{table.source} lacks {format_list(map(quoted, absent))}, which the model needs. {hint}"
            )
    else:
        found = _by_position(table, columns, used, target)
        if target.levels and target.position in found:
            _check_classes(table, found[target.position], target, single_input=len(used) == 1)
        if has_header or table.titles is not None:
            lacking = table.source if has_header else "The training table"
            table.note(f"{lacking} has no header, so the columns were taken in the order of training.")
    return [found[x.position] for x in used], found.get(target.position)


def _by_name(table: Table, columns: Sequence[Column], wanted: Sequence[Column]) -> dict[int, int]:
    """Maps training positions to new ones. Similar training names, such as x and X, must match exactly."""
    trained = collections.Counter(name_key(x.name) for x in columns)
    positions_by_key, exact = collections.defaultdict(list), {}
    for index, name in enumerate(table.names):
        positions_by_key[name_key((table.titles or table.names)[index] or name)].append(index)
        exact[name] = index
    found = {}
    for column in wanted:
        key = name_key(column.name)
        candidates = positions_by_key.get(key, [])
        if trained[key] > 1 or f"{key}(2)" in trained or not candidates:
            candidates = [exact[column.name]] if column.name in exact else []
        elif any((table.cells[:, x] != table.cells[:, candidates[0]]).any() for x in candidates[1:]):
            raise ValueError(
                f"{table.source} has several columns called {quoted(column.name)}; remove all but one"
            )
        if candidates:
            found[column.position] = candidates[0]
    return found


def _by_position(
    table: Table, columns: Sequence[Column], used: Sequence[Column], target: Column
) -> dict[int, int]:
    """Maps training positions to new ones by their order.

    An empty column may be padding or missing values, so all layouts that fit the table must agree.
    """
    trained = sorted(x.position for x in columns)
    layouts = [trained, [x for x in trained if x != target.position]]
    filled = table.filled_columns() or [0]
    candidates = [list(range(len(table.names))), list(range(filled[-1] + 1)), filled]
    fits = [dict(zip(a, b, strict=True)) for b in candidates for a in layouts if len(a) == len(b)]
    if not fits:  # the training table had empty columns, or the ignored ones are left out
        layouts = [list(range(trained[-1] + 1)), [x.position for x in used]]
        fits = [dict(zip(a, candidates[0], strict=True)) for a in layouts if len(a) == len(candidates[0])]
    names = format_list((quoted(x.name) for x in sorted(columns, key=lambda x: x.position)), 12)
    if not fits:
        raise ValueError(
            f"{table.source} has {len(table.names)} columns and cannot be matched by name, so it needs the "
            f"{len(trained)} of training in order, with or without {quoted(target.name)}: {names}"
        )
    if len({tuple(fit[x.position] for x in used) for fit in fits}) > 1:
        raise ValueError(
            f"{table.source} has an empty column and cannot be matched by name, so its columns are unclear; "
            "write NaN for a missing value, or remove the empty column"
        )
    return fits[0]


def _check_classes(table: Table, position: int, target: Target, single_input: bool) -> None:
    """Raises if the target's position does not hold its classes, which shows that columns are shifted."""
    codes = target.read(table, position)
    unknown = table.cells[codes < 0, position]
    varied = len(set(unknown)) > len(target.levels)  # so not a placeholder or a few new classes
    split = (
        single_input and table.separator == "," and not (codes >= 0).any()
    )  # a single column, split at its commas
    if len(unknown) > (codes >= 0).sum() and (varied or split):
        separator_hint = "; if the file has one column, give --separator tab" * split
        raise table.cell_error(
            position,
            unknown[0],
            f"is not a class of {quoted(target.name)}, which belongs in this column; with no header to "
            f"match by, the columns must be those of training, in order{separator_hint}",
        )
