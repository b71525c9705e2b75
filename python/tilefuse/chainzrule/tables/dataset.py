"""A training table with its inferred target and columns, shared by `fit` and `study`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tilefuse.chainzrule.tables.columns import OPTIONS, Column, Embed, infer_columns, inputs
from tilefuse.chainzrule.tables.header import HeaderHints
from tilefuse.chainzrule.tables.reader import Source, read_table
from tilefuse.chainzrule.tables.table import Reading, Table, quoted
from tilefuse.chainzrule.tables.target import Target, infer_target


@dataclasses.dataclass
class Dataset:
    table: Table
    target: Target
    columns: list[Column]
    roles: dict[str, int]  # the positions of the columns of --weight, --group and --time

    @classmethod
    def read(
        cls,
        source: Source,
        target: str | int,
        *,
        task: str | None = None,
        order: Sequence[str] = (),
        kinds: Mapping[str, Sequence[str | int] | None] | None = None,
        roles: Mapping[str, str | int | None] | None = None,
        reading: Reading | None = None,
    ) -> "Dataset":
        """Reads `source`. `kinds` maps keys of `OPTIONS` to the columns that are forced to that kind."""
        table = read_table(source, reading, HeaderHints([target] if isinstance(target, str) else []))

        def find(option: str, name: str | int) -> int:
            if isinstance(source, pd.DataFrame) and not isinstance(name, str) and name in source.columns:
                return list(source.columns).index(name)  # an integer column label, not a position
            return table.find(option, name)

        position = find("--target", target)
        overrides: dict[int, str] = {}
        for kind, names in (kinds or {}).items():
            for name in [names] if isinstance(names, str | int) else names or ():
                found = find(OPTIONS[kind], name)
                if found == position or overrides.setdefault(found, kind) != kind:
                    other = "--target" if found == position else OPTIONS[overrides[found]]
                    raise ValueError(f"{OPTIONS[kind]} and {other} both name {quoted(table.names[found])}")
        positions = {option: find(option, x) for option, x in (roles or {}).items() if x is not None}
        if same := [option for option, x in positions.items() if x == position]:
            raise ValueError(f"{same[0]} and --target both name {quoted(table.names[position])}")
        overrides = {x: "ignored" for option, x in positions.items() if option != "--time"} | overrides
        overrides = {i: "category" for i, x in enumerate(table.dtypes) if x.name == "category"} | overrides
        dtype: Any = table.dtypes and table.dtypes[position]
        if task == "ordinal" and not order and getattr(dtype, "ordered", False):
            order = [str(x) for x in dtype.categories]
        inferred, table = infer_target(table, position, task, order)
        return cls(table, inferred, infer_columns(table, position, overrides), positions)

    @property
    def used(self) -> list[Column]:
        return [x for x in self.columns if x.kind != "ignored"]

    @property
    def has_text(self) -> bool:
        return any(x.kind == "text" for x in self.columns)

    def inputs(self, embed: Embed) -> pd.DataFrame:
        return inputs(self.table, self.used, [x.position for x in self.used], embed)

    def targets(self) -> np.ndarray:
        values = self.target.read(self.table, self.target.position)
        return values if self.target.kind == "regression" else values.astype(np.int64)

    def summary(self) -> dict[str, Any]:
        fields = "name", "position", "kind", "missing", "remark"
        columns = [{k: getattr(x, k) for k in fields} | {"position": x.position + 1} for x in self.columns]
        return {
            "rows": len(self.table),
            "header": self.table.titles is not None,
            "target": self.target.name,
            "task": self.target.kind,
            "classes": list(self.target.classes) or None,
            "columns": columns,
            "notes": self.table.notes,
        }
