"""Reads the cells of a CSV or TSV file, which may be compressed."""

import collections
import csv
import io
import itertools
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.io.common import get_handle

from tilefuse.chainzrule.tables.numbers import is_number
from tilefuse.chainzrule.tables.table import MAX_BYTES, Grid, Reading, check_size, name_key

_SAMPLE_LINES = 200  # used to detect the separator


class _QuoteError(ValueError):
    pass


def read_delimited(path: Path, reading: Reading, single_column: str | None = None) -> Grid:
    """If the first line is the name `single_column`, the file has one column and commas do not split it."""
    text = _decode(path, reading.encoding)
    separator = "\t" if reading.separator == "tab" else reading.separator
    if sep_line := re.match(r'"?sep=([^\w"\n])"?.*', text):  # Excel's "sep=;" first line
        text, separator = text[sep_line.end() :], separator or sep_line[1]
    if '" ' in text:  # spaces after a line's closing quote
        text = re.sub(r'(?m)((?<!")(?:"")*") +$', r"\1", text)
    if single_column and name_key(text.partition("\n")[0].strip('"')) == name_key(single_column):
        separator = separator or "\t"
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    separator = separator or _find_separator(text, bool(re.search(r"(?i)\.t(sv|ab)\b", path.name)))
    dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": True}
    try:
        lines, lengths = _scan_rows(str(path), text, dialect)
    except _QuoteError:
        if separator != "\t":
            raise
        dialect["quoting"] = csv.QUOTE_NONE  # many programs write tabs and escape nothing
        lines, lengths = _scan_rows(str(path), text, dialect)
    if not lengths.any():
        raise ValueError(f"{path} is empty")
    # pandas takes the width from the first row, so prepend a dummy row of the maximum width.
    widest = separator.join("x" * lengths.max()) + "\n"
    verbatim = {"header": None, "dtype": object, "na_filter": False, "skip_blank_lines": False}
    cells = pd.read_csv(io.StringIO(widest + text), **verbatim, **dialect).to_numpy()[1 : len(lines) + 1]
    if "quoting" in dialect:
        cells = np.frompyfunc(_unquoted, 1, 1)(cells)
    return Grid(str(path), cells, lines, lengths, separator)


def _decode(path: Path, encoding: str) -> str:
    try:
        with get_handle(path, "rb", compression="infer", is_text=False) as opened:
            data = opened.handle.read(MAX_BYTES + 1)
    except Exception as error:  # each kind of compression raises its own types
        raise ValueError(f"{path} cannot be read: {error}") from error
    check_size(str(path), size=len(data))
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read().removeprefix("\ufeff")
    except LookupError as error:
        raise ValueError(f"--encoding: {error}") from error
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text ({error}); save it as UTF-8, or name its encoding: "
            "--encoding cp1252 for Excel's CSV in western languages, --encoding utf-16 for its Unicode text"
        ) from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(
            f"{path}, line {line} holds a NUL character; remove it, or for UTF-16 give --encoding utf-16"
        )
    return text.rstrip("\x1a")


def _find_separator(text: str, tsv_suffix: bool) -> str:
    """Returns the separator that splits the most lines into the same number of cells."""
    sample = [x for x in text[: 10**6].split("\n") if x.strip() and not x.startswith("# ")][:_SAMPLE_LINES]

    def score(separator: str) -> float:
        widths = [len(row) for row in csv.reader(sample, delimiter=separator, skipinitialspace=True)]
        split = collections.Counter(width for width in widths if width > 1)
        return (split.total() + max(split.values())) / len(widths) if split else 0

    # On a tie, as in 1,5;2,5, the comma wins only if some comma is neither a decimal mark nor punctuation.
    comma_separates = any(re.search(r",[^\d\s]|[^\W\d],\d", line) for line in sample)
    best = max("\t,;|" if comma_separates else "\t;|,", key=score)
    if tsv_suffix:  # it may be one column of sentences, so only a perfect split overrides the suffix
        tight = all(re.search(rf"\S\{best}\S", line) for line in sample)
        return best if len(sample) > 2 and tight and score(best) == 2 and "\t" not in text else "\t"
    return best if score(best) > 0.5 else ","


def _scan_rows(source: str, text: str, dialect: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's first line number and its number of cells, which pandas does not report."""
    raw = text.removesuffix("\n").split("\n")
    reader = csv.reader((line + "\n" for line in raw), strict=True, **dialect)
    lines, lengths, widest = [1], [], 0
    hint = 'put the whole cell in quotes, and write each quote mark inside it twice ("")'
    try:
        for row in reader:
            if reader.line_num > lines[-1] and _are_separate_rows(
                raw[lines[-1] - 1 : reader.line_num], len(row), dialect
            ):
                raise csv.Error
            lines.append(reader.line_num + 1)
            lengths.append(len(row))
            widest = max(widest, len(row))
            check_size(source, cells=len(lengths) * widest)
    except csv.Error as error:
        raise _QuoteError(
            f"{source}, line {lines[-1]}: a quote mark does not close at the end of its cell; {hint}"
        ) from error
    return np.array(lines[:-1]), np.array(lengths)


def _are_separate_rows(lines: list[str], width: int, dialect: dict[str, Any]) -> bool:
    """Whether a multi-line quoted row is really several rows between two stray quote marks."""
    rows = [line.split(dialect["delimiter"]) for line in lines if line]
    if width < 2 or any(len(a) != len(b) for a, b in itertools.pairwise(rows)) or len(rows[0]) < width:
        return False
    patterns = {tuple(is_number(cell.strip()) for cell in row) for row in rows}
    return dialect["delimiter"] == "\t" or (len(patterns) == 1 and any(patterns.pop()))


def _unquoted(cell: str) -> str:
    is_quoted = cell.startswith('"') and re.fullmatch(r'"(?:[^"]|"")*"', cell)
    return cell[1:-1].replace('""', '"') if is_quoted else cell
