"""Infers a column's kind from its name and its cells, without looking at the target."""

import collections
import re

import numpy as np
import pandas as pd

from tilefuse.chainzrule.tables.categories import category_key
from tilefuse.chainzrule.tables.dates import YYYYMMDD, is_date
from tilefuse.chainzrule.tables.numbers import is_missing, is_number, parse
from tilefuse.chainzrule.tables.table import quoted

FEW_VALUES = 20  # distinct values
_ID_NAME = re.compile(
    r"(?i:(?:^|[\W_])(?:id|uuid|guid|zip|(?:zip|post|postal)[\W_]?code)$|^id[\W_]|^(?:index|row|#|no\.|nr\.?)$)"
    r"|[a-z]I[dD]$"
)
_MAX_SCALE_LEVELS = 12  # of a rating scale like 0, 1, 2, 3+
_CODE = re.compile(r"[A-Z][A-Z\d./ -]*\d{3}")
_DIGITS = re.compile(r"-?\d+(?:\.\d+)?")
_FRACTION = re.compile(r"-?\d*[.,]0*[1-9]\d*")
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{1,3}|\S+")  # some scripts have no spaces


def numeric_kind(cells: np.ndarray) -> str | None:
    """Returns "number" or "date" if half of the cells or of the distinct values parse as one, else None."""
    if all(map(_DIGITS.fullmatch, cells[:: max(1, len(cells) // 2000)])):
        return "number"
    counts = pd.Series(cells, dtype=object).value_counts(sort=False)
    sample = {x: n for x, n in counts.iloc[:: max(1, len(counts) // 2000)].items() if not is_missing(x)}
    numbers = {x: number for x in sample if (number := parse(x))}
    units = collections.Counter(x.unit for x in numbers.values() if x.unit[:1].isalnum())
    unit = next((x for x, count in units.most_common(1) if count > 2), "")
    kinds = {
        "number": [x for x in numbers if is_number(x) or numbers[x].unit == unit],
        "date": [x for x in sample if is_date(x)],
    }
    for kind, found in kinds.items():
        most_cells = 2 * sum(sample[x] for x in found) >= sum(sample.values())
        most_values = len(found) > 2 and 2 * len(found) >= len(sample)
        if found and (most_cells or most_values):
            return kind
    if len(kinds["number"]) > FEW_VALUES and 5 * len(kinds["number"]) >= len(sample):
        return "number"
    return None


def infer_kind(name: str, cells: np.ndarray) -> tuple[str, str]:
    """Returns (kind, reason). Only an ignored column, or numbers read as something else, has a reason."""
    codes, distinct = pd.factorize(cells)
    # With many distinct values, normalising their spellings is slow and does not change the result.
    keys = cells if len(distinct) > 200 else np.array([category_key(x) for x in distinct], object)[codes]
    present = cells[keys != ""]
    values = len(set(keys) - {""})
    if len(set(keys)) == 1:
        return "ignored", "always the same" if values else "empty"
    mostly_unique = 2 * values > len(present) and (values > FEW_VALUES or values == len(present) > 5)
    kind = numeric_kind(cells)
    # Distinct codes have one length, unlike the counts under "lines of code".
    counts = kind == "number" and mostly_unique and len(set(map(len, present))) > 1
    named = _ID_NAME.search(name) or (re.search(r"(?i)(?:^|[\W_])code$", name) and not counts)
    if named and not any(map(_FRACTION.fullmatch, distinct[:100])):
        return ("ignored", "an identifier") if mostly_unique else ("category", "named as codes" * bool(kind))
    if kind == "number" and all(YYYYMMDD.fullmatch(x) or is_missing(x) for x in distinct):
        return "date", "written as year, month and day"
    if kind == "number" and (word := _word_in_scale(cells)):
        return "category", f"it has {quoted(word)} among a few numbers"
    if kind and not _are_codes(distinct):
        return ("ignored", "counts the rows") if _is_row_counter(cells) else (kind, "")
    words = np.mean([len(_WORD.findall(x)) for x in distinct[:1000] if x])
    if words >= 3 and (mostly_unique or values > 100):
        return "text", ""
    return ("ignored", "an identifier") if mostly_unique else ("category", "")


def _word_in_scale(cells: np.ndarray) -> str | None:
    """Returns the "3+" of a scale like 0, 1, 2, 3+: a non-number that is too frequent to be a typo."""
    counts = pd.Series(cells, dtype=object).value_counts()
    if len(counts) > FEW_VALUES:
        return None
    counts = counts[[not is_missing(x) for x in counts.index]]
    units = {x: "" if is_number(x) else number.unit for x in counts.index if (number := parse(x))}
    usual_unit = next((unit for x, unit in units.items() if x != "0"), "")
    words = counts[[x != "0" and units.get(x) != usual_unit for x in counts.index]]
    numbers = counts.drop(words.index)
    is_scale = len(counts) <= _MAX_SCALE_LEVELS and numbers.sum() >= 4 * len(numbers)
    return words.index[0] if is_scale and len(words) and words.iloc[0] >= max(3, len(cells) / 50) else None


def _are_codes(distinct: np.ndarray) -> bool:
    """Whether the column holds ticket or invoice codes: integers mixed with many values like "PC 17599"."""
    sample = [x for x in distinct[:: max(1, len(distinct) // 2000)] if not x.isdecimal()]
    codes = sum(bool(_CODE.fullmatch(x)) and not is_date(x) for x in sample)
    return codes > FEW_VALUES and not any(map(is_number, sample))


def _is_row_counter(cells: np.ndarray) -> bool:
    """Whether the cells are 0, 1, 2, ... or 1, 2, 3, ..., allowing for deleted rows."""
    if len(cells) < 10 or not all(x.isdecimal() and len(x) < 10 for x in cells):
        return False
    values = cells.astype(np.int64)
    return bool(values[0] <= 1 and (np.diff(values) > 0).all() and values[-1] <= 1.5 * len(values))
