"""Parses formatted numbers: 1,234.5, 1.234,5, (12), 5%, $3, 12 kg and 4 days 17:50:25."""

import collections
import math
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from tilefuse.chainzrule.tables.table import Table, quoted

# Missing-value markers in any column.
BLANKS = frozenset(
    ["", "?", "nan", "nat", "null", "(null)", "<na>", "n/a", "\\n"]
    + [f"#{x}" for x in ("n/a", "na", "div/0!", "value!", "ref!", "name?", "num!", "null!", "nv", "wert!")]
)
# Missing-value markers in number and date columns. Elsewhere they may be categories: NA is Namibia.
MISSING = BLANKS | {"na", "n.a.", "n.a", "none", "nil", "missing", "unknown", "nd", "n.d.", "k.a."}
MISSING |= {"not available", "-", "--", "---", "–", "—", ".", "..", "..."}

_CURRENCY = r"(?:US|R|A|C)?[$€£¥₹₩₽₺₪]|USD|EUR|GBP|JPY|CHF|CAD|AUD|CNY|INR"
_SYMBOLS = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹"}
_AREA = r"(?:[ckm]?m|ft|in|yd|mi)[23]|sq\.? ?(?:ft|m)"
_NUMBER = re.compile(
    rf"(?P<open>\()?(?P<sign>[+-])? ?(?:(?P<currency>{_CURRENCY}) ?)?(?P<inner>[-(])?"
    r"(?P<digits>[.,]?\d(?:[\d.,]|[ '_](?=\d{3}))*)(?P<exponent>[eE][+-]?\d+)?(?P<minus>-)?"
    rf"(?: ?(?P<unit>%|{_CURRENCY}|°[CF]?|{_AREA}|[^\W\d_]{{1,9}}(?:/[^\W\d_]{{1,3}})?))?(?P<close>\))?"
)
_DURATION = re.compile(r"-?\d{1,5} days?,? \+?\d\d?:[0-5]\d:[0-5]\d(?:\.\d+)?")
_PLAIN = re.compile(r"-?\d{1,300}(?:\.(?:\d{1,2}|\d{4,}))?")  # the common, unambiguous case
_DIGITS = {
    ".": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}|[1-9]\d{0,2}(?:[ '_]\d{3})+)(?:\.\d*)?"),
    ",": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:[. '_]\d{3})+)(?:,\d*)?"),
}
_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {
    **dict.fromkeys(map(ord, "\u00a0\u202f\u2009"), ord(" ")),
    **dict.fromkeys(map(ord, "−–"), ord("-")),
    0x2019: ord("'"),
}


class Number(NamedTuple):
    """A cell's value with "." as the decimal mark, and with ",". None where that reading is invalid."""

    point: float | None
    comma: float | None
    unit: str = ""


def parse(cell: str) -> Number | None:
    if _PLAIN.fullmatch(cell):
        return Number(float(cell), None if "." in cell else float(cell))
    if _DURATION.fullmatch(cell):
        return Number(days := pd.Timedelta(cell).total_seconds() / 86400, days, "day")
    found = _NUMBER.fullmatch(cell.translate(_ASCII).removeprefix("'"))
    if not found or (found["currency"] and found["unit"]):
        return None
    signs = [x for x in found.group("open", "sign", "inner", "minus") if x]
    if len(signs) > 1 or ("(" in signs) != bool(found["close"]):
        return None
    unit = found["currency"] or found["unit"] or ""
    values: list[float | None] = []
    for mark, pattern in _DIGITS.items():
        digits = re.sub(rf"[^\d{mark}]", "", found["digits"]).replace(",", ".")
        if pattern.fullmatch(found["digits"]):
            value = float(digits + (found["exponent"] or "e-2" * (unit == "%")))
            value /= 100 if unit == "%" and found["exponent"] else 1
            values.append(-value if signs not in ([], ["+"]) else value)
        else:
            values.append(None)
    known = [x for x in values if x is not None]
    return Number(values[0], values[1], unit_key(unit)) if known and math.isfinite(known[0]) else None


def unit_key(unit: str) -> str:
    """Gives one spelling to USD and $, to m² and m2, and to years and year."""
    return _SYMBOLS.get(unit) or re.sub(r"(?<=\w[^\Ws])s$", "", unit.replace("²", "2").replace("³", "3"))


def is_missing(cell: str) -> bool:
    return cell.casefold() in MISSING


def is_number(cell: str) -> bool:
    """Whether the cell is a number with no unit other than a currency or "%". "2nd" and "12B" are not."""
    number = parse(cell)
    return number is not None and not number.unit[:1].isalnum()


def read_numbers(table: Table, column: int, hint: str, train_magnitude: float = 0) -> tuple[np.ndarray, str]:
    """Returns a column's values, with NaN for missing cells, and their common unit.

    `hint` is appended to the error for a cell that is not a number. At prediction, `train_magnitude` is the
    column's mean absolute value in training, which helps to settle the decimal mark.
    """
    if table.reading.decimal != "," and (plain := _parse_plain_column(table.cells[:, column])) is not None:
        if (plain % 1 > 0).any():
            table.notations[column] = f"{table.separator}."
        return plain, ""
    codes, cells = pd.factorize(table.cells[:, column])
    numbers = {}
    for cell in cells:
        if (number := parse(cell)) is not None:
            numbers[cell] = number
        elif not is_missing(cell):
            finite = "finite " * ("inf" in cell.lower())
            raise table.cell_error(column, cell, f"is not a {finite}number; {hint}")
    unit = _common_unit(table, column, numbers, hint)
    mark = table.reading.decimal or _decimal_mark(table, column, numbers, train_magnitude)
    if any(x.point != x.comma for x in numbers.values()):
        table.notations[column] = f"{table.separator}{mark}"
    values = {cell: number.point if mark == "." else number.comma for cell, number in numbers.items()}
    for cell, value in values.items():
        if value is None:
            reason = "--decimal says" if table.reading.decimal else "in the rest of the column; correct it"
            raise table.cell_error(
                column, cell, f"is not a number with {mark!r} as the decimal mark, as {reason}"
            )
    return np.array([values.get(cell, np.nan) for cell in cells], np.float64)[codes], unit


def _parse_plain_column(cells: np.ndarray) -> np.ndarray | None:
    """A fast path for columns of unformatted numbers. Returns None if it does not apply."""
    point_is_decimal = any(number and number.comma is None for number in map(parse, cells[:100]))
    if re.search(r"[^\d.eE+-]" if point_is_decimal else r"[^\d-]", "".join(cells)):
        return None
    try:
        values = np.where(cells == "", "nan", cells).astype(np.float64)
    except (ValueError, OverflowError):
        return None
    return None if np.isinf(values).any() else values


def _common_unit(table: Table, column: int, numbers: dict[str, Number], hint: str) -> str:
    units = collections.Counter(x.unit for x in numbers.values() if x.unit or x.point != 0)
    if "%" not in units and not any(x[:1].isalnum() for x in units):
        del units[""]  # a currency sign on some cells only is harmless; 5% beside 5, or 5k, is not
    if len(units) > 1:
        (usual, _), (other, _) = units.most_common(2)
        cell = next(cell for cell, x in numbers.items() if x.unit == other and (other or x.point != 0))
        others = f"are in {quoted(usual)}" if usual else "have no unit"
        raise table.cell_error(column, cell, f"is unlike the other numbers, which {others}; {hint}")
    return next(iter(units), "")


def _decimal_mark(table: Table, column: int, numbers: dict[str, Number], train_magnitude: float) -> str:
    """Infers the decimal mark from the column's cells.

    If all are ambiguous, like 1,234, it falls back on the other columns, the training file, the currency and
    the separator.
    """
    votes = _decimal_mark_votes(list(numbers.values()))
    ambiguous = [cell for cell, x in numbers.items() if x.point != x.comma]
    if votes or not ambiguous:
        return max(".,", key=lambda mark: votes[mark])
    if table.marks is None:
        columns = ([parse(x) for x in set(cells) if not is_missing(x)] for cells in table.cells[:1000].T)
        table.marks = {mark for x in columns if all(x) for mark in _decimal_mark_votes(list(filter(None, x)))}
    # Not for workbooks, whose numeric cells say nothing about the locale of numbers stored as text.
    if len(table.marks) == 1 and table.separator is not None:
        return next(iter(table.marks))
    if (trained := table.notations.get(column, ""))[:-1] == table.separator:
        return trained[-1]
    if all("," in x and numbers[x].unit in ("$", "£", "¥", "₹") for x in ambiguous):
        return "."
    if not any("," in cell for cell in ambiguous) and table.separator != ";":
        hundreds = any(x.point == x.comma and abs(x.point or 0) >= 100 for x in numbers.values())
        if table.separator == "," or not (hundreds or train_magnitude >= 1000):
            return "."
    point, comma, _ = numbers[ambiguous[0]]
    raise table.cell_error(
        column, ambiguous[0], f"may be {point:g} or {comma:g}; give --decimal . or --decimal ,"
    )


def _decimal_mark_votes(numbers: list[Number]) -> collections.Counter[str]:
    return collections.Counter("." if x.comma is None else "," for x in numbers if None in x)
