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

    @classmethod
    def read(
        cls,
        source: Source,
        target: str | int,
        *,
        task: str | None = None,
        order: Sequence[str] = (),
        kinds: Mapping[str, Sequence[str | int] | None] | None = None,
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
        if isinstance(source, pd.DataFrame):
            overrides = {
                i: "category" for i, x in enumerate(source.dtypes) if x.name == "category"
            } | overrides
            if task == "ordinal" and not order and getattr(source.dtypes.iloc[position], "ordered", False):
                order = [str(x) for x in source.dtypes.iloc[position].categories]
        inferred, table = infer_target(table, position, task, order)
        return cls(table, inferred, infer_columns(table, position, overrides))

    @property
    def has_text(self) -> bool:
        return any(x.kind == "text" for x in self.columns)

    def inputs(self, embed: Embed) -> pd.DataFrame:
        used = [x for x in self.columns if x.kind != "ignored"]
        return inputs(self.table, used, [x.position for x in used], embed)

    def targets(self) -> np.ndarray:
        values = self.target.read(self.table, self.target.position)
        return values if self.target.kind == "regression" else values.astype(np.int64)

    def summary(self) -> dict[str, Any]:
        columns = [
            {
                "name": x.name,
                "position": x.position + 1,
                "kind": x.kind,
                "missing": x.missing,
                "remark": x.remark,
            }
            for x in self.columns
        ]
        return {
            "rows": len(self.table),
            "header": self.table.titles is not None,
            "target": self.target.name,
            "task": self.target.kind,
            "classes": list(self.target.classes) or None,
            "columns": columns,
            "notes": self.table.notes,
        }
