"""Dates and times, as days since 1970."""

import re
import warnings

import numpy as np
import pandas as pd

from tilefuse.chainzrule.tables.numbers import is_missing
from tilefuse.chainzrule.tables.table import Table

_ZONE = r"Z|UTC|GMT|[+-]\d\d(?::?\d\d)?"
_TIME = rf"(?P<time>(?:T|,? +)\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:\s?[AP]M)?(?: ?(?:{_ZONE}))?)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_YEAR_LAST = re.compile(rf"(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{{4}}|\d\d){_TIME}", re.I)
_UNAMBIGUOUS = re.compile(
    rf"(?:[12]\d{{3}}(?:[./-]\d\d?[./-]\d\d?|-(?:0\d|1[012]))"
    rf"|(?:[a-z]{{3,9}},? )?(?:\d\d?[ -]{_MONTH},?[ -](?:\d\d)?\d\d"
    rf"|{_MONTH}(?: \d\d?,?)?[ -]\d{{4}})){_TIME}",
    re.I,
)
_CLOCK = re.compile(r"-?(\d{1,7}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?:\s?([AP])M)?", re.I)


def is_date(cell: str) -> bool:
    return bool(_UNAMBIGUOUS.fullmatch(cell) or _YEAR_LAST.fullmatch(cell) or _CLOCK.fullmatch(cell))


def read_dates(table: Table, column: int, hint: str) -> np.ndarray:
    """Returns days since 1970, with NaN for missing cells. `hint` is appended to errors.

    A time with a time zone is converted to UTC. A time without a date counts from day 0.
    """
    codes, cells = pd.factorize(table.cells[:, column])
    year_last = {cell: found for cell in cells if (found := _YEAR_LAST.fullmatch(cell))}
    order = table.reading.dates or _infer_order(table, column, year_last)
    normalised = [
        _year_first(year_last[x], order) if x in year_last else x if _UNAMBIGUOUS.fullmatch(x) else None
        for x in cells
    ]
    with warnings.catch_warnings(action="ignore"):
        stamps = pd.to_datetime(
            pd.Series(normalised, dtype=object), format="mixed", utc=True, errors="coerce"
        )
    seconds = stamps.dt.tz_localize(None).to_numpy("datetime64[s]")
    days = (seconds - np.datetime64(0, "s")) / np.timedelta64(1, "D")
    for index in np.flatnonzero(np.isnan(days)):
        if clock := _CLOCK.fullmatch(cells[index]):
            hours = int(clock[1]) % 12 + 12 * (clock[4].upper() == "P") if clock[4] else int(clock[1])
            duration = (hours * 3600 + int(clock[2]) * 60 + float(clock[3] or 0)) / 86400
            days[index] = -duration if cells[index].startswith("-") else duration
        elif not is_missing(cells[index]):
            kind = f"a date in the order {order}" if cells[index] in year_last else "a date"
            raise table.cell_error(column, cells[index], f"is not {kind}; {hint}")
    return days[codes]


def _infer_order(table: Table, column: int, dates: dict[str, re.Match[str]]) -> str:
    day_first = sum(int(x[1]) > 12 or x[2] == "." for x in dates.values())
    month_first = sum(int(x[3]) > 12 for x in dates.values())
    ambiguous = [cell for cell, x in dates.items() if int(x[1]) != int(x[3])]
    if ambiguous and not day_first and not month_first:
        raise table.cell_error(
            column, ambiguous[0], "may have the day or the month first; give --dates dmy or --dates mdy"
        )
    return "dmy" if day_first >= month_first else "mdy"


def _year_first(date: re.Match[str], order: str) -> str | None:
    day, month = map(int, (date[1], date[3]) if order == "dmy" else (date[3], date[1]))
    year = int(date[4]) + (0 if len(date[4]) == 4 else 2000 if int(date[4]) < 50 else 1900)
    return f"{year:04}-{month:02}-{day:02}{date['time'] or ''}" if month <= 12 else None
