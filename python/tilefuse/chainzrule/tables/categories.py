"""Normalises category spellings to keys. Saved models store these keys, so the rules must not change."""

import difflib
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tilefuse.chainzrule.tables.numbers import BLANKS
from tilefuse.chainzrule.tables.table import Table, format_lines, format_list, quoted

_BOOLEAN_WORDS = (
    ("true", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"),
    ("false", "falsch", "faux", "falso", "onwaar"),
)


def category_key(cell: str) -> str:
    """Normalises a cell: "Male" equals "male" and "2.0" equals "2". A blank cell gives "".

    Codes of one or two letters keep their case, so "aa" and "Aa" stay distinct.
    """
    key = " ".join(unicodedata.normalize("NFKC", cell).replace("\u2019", "'").replace("−", "-").split())
    if key.casefold() in BLANKS:
        return ""
    if integer := re.fullmatch(r"([+-]?\d{1,30})(?:[.,](?:00?|0{4,}))?", key):
        return str(int(integer[1]))
    if re.fullmatch(r"-?\d(?:[.,]\d+)?[eE][+-]0\d", key):  # numpy's 1.000e+00
        return repr(float(key.replace(",", "."))).removesuffix(".0")
    if re.fullmatch(r"-?\d+,\d+", key):
        return key.replace(",", ".")
    key = re.sub(r"(?<=\w[^\W\d])\.$", "", key)
    return key.casefold() if len(key) > 2 or key.casefold() in ("no", "ok", "ja") else key


def category_keys(cells: np.ndarray) -> np.ndarray:
    codes, distinct = pd.factorize(cells)
    return np.array([category_key(x) for x in distinct], object)[codes]


def spellings(table: Table, column: int) -> dict[str, str]:
    """Maps each category's key to its most frequent spelling."""
    found: dict[str, list[str]] = {}
    for cell in pd.Series(table.cells[:, column]).value_counts().index:
        found.setdefault(category_key(cell), []).append(cell)
    found.pop("", None)
    if merged := [" = ".join(map(quoted, cells)) for cells in found.values() if len(cells) > 1]:
        table.note(f"In {quoted(table.names[column])}, merged {format_list(merged, 3)}.")
    spelling = {key: found[key][0] for key in sorted(found, key=lambda x: (x.casefold(), x))}
    _note_typos(table, column, spelling)
    return spelling


def _note_typos(table: Table, column: int, spelling: dict[str, str]) -> None:
    keys = category_keys(table.cells[:, column])
    counts = pd.Series(keys[keys != ""]).value_counts()
    common = [x for x in counts.index[counts >= 10][:100] if not re.search(r"\d", x)]
    for key in counts.index[counts == 1][:20]:
        for close in difflib.get_close_matches(key, common, 1, 0.75):
            where = format_lines(table.lines[keys == key])
            table.note(
                f"{quoted(spelling[key])} in {quoted(table.names[column])} ({where}) "
                f"is kept apart from {quoted(spelling[close])}; correct it if it is a typo."
            )


def match_keys(cells: np.ndarray, known: Sequence[str]) -> np.ndarray:
    """Like `category_keys`, but maps unseen keys to `known` ones where that is unambiguous.

    A key matches a known key that differs only in case, or is the same boolean in another language.
    """
    folded: dict[str, list[str]] = {}
    for key in known:
        folded.setdefault(key.casefold(), []).append(key)
    unambiguous = {key: same[0] for key, same in folded.items() if len(same) == 1}
    for words in _BOOLEAN_WORDS:
        if len(same := [key for key in known if key in words]) == 1:
            unambiguous |= dict.fromkeys(words, same[0])
    return np.array([unambiguous.get(key.casefold(), key) for key in category_keys(cells)], object)
