"""Dates and times, as days since 1970. pandas parses them, once their order and century are settled."""

import re
import warnings

import numpy as np
import pandas as pd

from tilefuse.chainzrule.tables.numbers import is_missing, parse
from tilefuse.chainzrule.tables.table import Table, quoted

_ZONE = r"Z|UTC|GMT|[+-]\d\d(?::?\d\d)?"
_TIME = rf"(?P<time>(?:T|,? +)\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:\s?[AP]M)?(?: ?(?:{_ZONE}))?)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_YEAR_LAST = re.compile(rf"(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{{4}}|\d\d){_TIME}", re.I)
_UNAMBIGUOUS = re.compile(
    rf"(?:[12]\d{{3}}(?:[./-]\d\d?[./-]\d\d?|-(?:0\d|1[012]))|(?:[a-z]{{3,9}},? )?"
    rf"(?:\d\d?[ -]{_MONTH},?[ -](?:\d\d)?\d\d|{_MONTH}(?:(?: \d\d?,?)?[ -]\d{{4}}|-\d\d))){_TIME}",
    re.I,
)
_SHORT_YEAR = re.compile(rf"^((?:\d\d?[./-] ?\d\d?[./-] ?|{_MONTH}-))(\d\d)(?!\d)", re.I)
_CLOCK = re.compile(r"-?(\d{1,7}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?:\s?([AP])M)?", re.I)
YYYYMMDD = re.compile(r"(?:19|20)\d\d(?:0[1-9]|1[012])(?:0[1-9]|[12]\d|3[01])")


def is_date(cell: str) -> bool:
    return bool(_UNAMBIGUOUS.fullmatch(cell) or _YEAR_LAST.fullmatch(cell) or _CLOCK.fullmatch(cell))


def read_dates(table: Table, column: int, hint: str) -> np.ndarray:
    """Returns days since 1970 in UTC, or NaN if missing. A bare time is on day 0. `hint` ends an error."""
    codes, cells = pd.factorize(table.cells[:, column])
    full = [_SHORT_YEAR.sub(lambda x: f"{x[1]}{19 + (int(x[2]) < 50)}{x[2]}", cell) for cell in cells]
    if full != list(cells):
        name = quoted(table.names[column])
        table.note(f"Two-digit years in {name} are read as 1950 to 2049; write four digits for others.")
    order = _order(table, column, [found for cell in cells if (found := _YEAR_LAST.fullmatch(cell))])
    with warnings.catch_warnings(action="ignore"):
        texts = pd.Series([_year_first(x, order) for x in full], dtype=object)
        stamps = pd.to_datetime(texts, format="mixed", utc=True, errors="coerce").dt.tz_localize(None)
    days = (stamps.to_numpy("datetime64[s]") - np.datetime64(0, "s")) / np.timedelta64(1, "D")
    for index in np.flatnonzero(np.isnan(days)):
        if clock := _CLOCK.fullmatch(cell := cells[index]):
            hours = int(clock[1]) % 12 + 12 * (clock[4].upper() == "P") if clock[4] else int(clock[1])
            duration = (hours * 3600 + int(clock[2]) * 60 + float(clock[3] or 0)) / 86400
            days[index] = -duration if cell.startswith("-") else duration
        elif (number := parse(cell)) and number.unit == "day":
            days[index] = number.point
        elif not is_missing(cell):
            kind = f"a date in the order {order}" if _YEAR_LAST.fullmatch(cell) else "a date"
            raise table.cell_error(column, cell, f"is not {kind}; {hint}")
    return days[codes]


def _order(table: Table, column: int, dates: list[re.Match[str]]) -> str:
    """By `--dates`, or else by the days past 12, by the training file, or by dots, which mean day first."""
    votes = {"dmy": sum(int(x[1]) > 12 for x in dates), "mdy": sum(int(x[3]) > 12 for x in dates)}
    found = max(votes, key=votes.__getitem__) if any(votes.values()) else table.notations.get(column)
    order = table.reading.dates or found or "dmy" * any(x[2] == "." for x in dates)
    if not order and (cell := next((x[0] for x in dates if int(x[1]) != int(x[3])), None)):
        problem = "may have the day or the month first; give --dates dmy or --dates mdy"
        raise table.cell_error(column, cell, problem)
    table.notations[column] = order
    return order or "dmy"


def _year_first(cell: str, order: str) -> str | None:
    if date := _YEAR_LAST.fullmatch(cell):
        day, month = map(int, (date[1], date[3]) if order == "dmy" else (date[3], date[1]))
        return f"{date[4]}-{month:02}-{day:02}{date['time'] or ''}" if month <= 12 else None
    return cell if _UNAMBIGUOUS.fullmatch(cell) or YYYYMMDD.fullmatch(cell) else None
