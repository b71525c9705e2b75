"""Encodes a raw table as bounded float inputs, with statistics that are fitted on the training data.

Pickles and saved models refer to the names and fields of the dataclasses here, so those must not change,
and a new field needs a default.
"""

import contextlib
import datetime
import math
import warnings
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.utils import check_array

from tilefuse.chainzrule.scaling import Scale, compress

FEW_CATEGORIES = 32  # above this many, categories that occur once are dropped
MAX_CATEGORIES = 256
MAX_CELLS = 2**30
_MAX_BINS, _ROWS_PER_BIN = 16, 32
_MAX_BINNED_COLUMNS = 100  # more are probably an embedding or a spectrum, where bins only add noise
_MIN_VALUES_TO_WARN = 10  # fewer values could all be unseen categories by chance
_VECTOR_VARIANCE = 4  # total over an embedding's columns; an ordinary column has variance 1

Vectors = Sequence[Sequence[int]]  # the column indices of each embedding


@dataclass(frozen=True)
class Numbers:
    """A numeric column: standardised, with missing values imputed by the mean.

    If the training column had missing values (`has_gaps`), a missing indicator is added as a second input.
    With `knots`, so is a ramp for each bin between two of them: the piecewise-linear encoding of Gorishniy et
    al., 2022, "On Embeddings for Numerical Features in Tabular Deep Learning".
    """

    scale: Scale
    has_gaps: bool
    may_be_text: bool  # the training column was empty or numeric strings ("1", "2"), so "3+" may follow
    dates: bool = False
    knots: tuple[float, ...] = ()  # quantiles of the z-scores
    ramp_means: tuple[float, ...] = ()

    @property
    def width(self) -> int:
        return 1 + self.has_gaps + len(self.ramp_means)

    def encode(self, column: pd.Series) -> np.ndarray:
        if column.notna().any() and self.dates != _holds_dates(column):
            column = self._as_dates(column)
        try:
            values = _check_finite(column, _to_floats(column))
        except _NotNumericError as error:
            message = f"column {column.name!r} held numbers in training; now: {error}"
            if not self.may_be_text:
                raise ValueError(message) from None
            warnings.warn(f"{message}. Such cells count as missing.", stacklevel=2)
            values = _check_finite(column, _to_floats(pd.to_numeric(column.astype(object), errors="coerce")))
        missing = np.isnan(values)
        z_scores = np.where(missing, 0, compress(self.scale.standardise(values)))
        inputs = np.stack([z_scores, missing][: 1 + self.has_gaps], axis=1)
        if not self.knots:
            return inputs
        return np.hstack([inputs, (_ramps(z_scores, self.knots) - self.ramp_means) * ~missing[:, None]])

    def with_bins(self, column: pd.Series, bins: int) -> "Numbers":
        z_scores = self.encode(column)[~np.isnan(_to_floats(column)), 0].astype(np.float32).astype(float)
        knots = np.unique(np.quantile(z_scores, np.linspace(0, 1, bins + 1))) if len(z_scores) else z_scores
        if len(knots) < 3 or len(np.unique(z_scores)) < 3:
            return self
        means = _ramps(z_scores, knots).mean(0)
        return replace(self, knots=tuple(knots.tolist()), ramp_means=tuple(means.tolist()))

    def _as_dates(self, column: pd.Series) -> pd.Series:
        if not self.dates and self.may_be_text:  # the training column may have been empty
            return column
        if not self.dates:
            raise ValueError(f"column {column.name!r} held no dates in training, and now does")
        if column.dtype.kind == "O":
            with contextlib.suppress(ValueError):
                return pd.to_datetime(column, format="ISO8601", utc=True)
        raise ValueError(f"column {column.name!r} held dates in training; convert it with pandas.to_datetime")


@dataclass(frozen=True)
class Categories:
    """A one-hot column. A missing value is the category "", and an unseen category is all zeros."""

    names: list[str]

    @property
    def width(self) -> int:
        return max(len(self.names), 1)

    def encode(self, column: pd.Series) -> np.ndarray:
        codes = pd.Index(self.names).get_indexer(_to_strings(column))
        if self.names and column.notna().sum() >= _MIN_VALUES_TO_WARN and (codes[column.notna()] < 0).all():
            warnings.warn(
                f"no cell of column {column.name!r} is a category seen in training, such as "
                f"{self.names[-1]!r}, so the column is ignored. Has its type or spelling changed?",
                stacklevel=2,
            )
        return codes[:, None] == np.arange(self.width)


@dataclass(frozen=True)
class Columns:
    """The fitted encoders of a table, one per column."""

    columns: list[Numbers | Categories]

    @classmethod
    def fit(cls, table: pd.DataFrame, vectors: Vectors = (), bins: int | str = 1) -> "Columns":
        """Each numeric column outside `vectors` gets up to `bins` bins. 1 means none."""
        columns: list[Any] = [_fit_column(column) for _, column in table.items()]
        _downscale_embeddings(columns, vectors)
        embedded = {position for vector in vectors for position in vector}
        numeric = [i for i, x in enumerate(columns) if isinstance(x, Numbers) and i not in embedded]
        if bins == "auto":
            count = min(max(len(table) // _ROWS_PER_BIN, 1), _MAX_BINS)
            cells = len(table) * (cls(columns).width + count * len(numeric))
            bins = count if len(numeric) <= _MAX_BINNED_COLUMNS and cells <= MAX_CELLS // 4 else 1
        for position in numeric if bins != 1 else ():
            columns[position] = columns[position].with_bins(table.iloc[:, position], bins)
        return cls(columns)

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    @property
    def ramps(self) -> int:
        return sum(len(x.ramp_means) for x in self.columns if isinstance(x, Numbers))

    def encode(self, table: pd.DataFrame) -> np.ndarray:
        """Returns float32 (n_samples, width), within ±`scaling.LIMIT`."""
        _check_size(len(table), self.width)
        inputs, start = np.empty((len(table), self.width), np.float32), 0
        for encoder, (_, column) in zip(self.columns, table.items(), strict=True):
            inputs[:, start : start + encoder.width] = encoder.encode(column)
            start += encoder.width
        return inputs

    def sum_by_column(self, values: np.ndarray) -> np.ndarray:
        """Sums (n_samples, width) over each column's inputs, to (n_samples, n_columns)."""
        return np.add.reduceat(values, np.cumsum([0, *(x.width for x in self.columns[:-1])]), axis=1)

    def to_json(self) -> list[dict[str, Any]]:
        return [asdict(column) for column in self.columns]

    @classmethod
    def from_json(cls, columns: list[dict[str, Any]]) -> "Columns":
        return cls([Categories(**x) if "names" in x else _numbers_from_json(**x) for x in columns])


def as_table(X: Any, polars_dtypes: bool = True) -> pd.DataFrame:
    """Converts any scikit-learn `X` to a DataFrame, with scikit-learn's errors for bad shapes."""
    if polars_dtypes and hasattr(X, "iter_columns"):  # by column, as one array would lose the dtypes
        X = pd.DataFrame({x.name: _from_polars(x) for x in X.iter_columns()})
    if isinstance(X, pd.DataFrame):
        if X.empty:
            raise ValueError(f"X must have a row and a column at least; got shape {X.shape}")
        return X
    if scipy.sparse.issparse(X):
        _check_size(*X.shape)
        X = X.toarray()
    elif isinstance(X, list | tuple) and np.asarray(X).dtype.kind == "U":
        X = np.array(X, dtype=object)  # or NaN would become the text "nan"
    return pd.DataFrame(check_array(X, dtype=None, ensure_all_finite=False, input_name="X"), copy=False)


def _from_polars(column: Any) -> Any:
    values = column.to_numpy()
    return pd.Categorical(values) if str(column.dtype).startswith(("Categorical", "Enum")) else values


def _numbers_from_json(scale: dict[str, Any], **fields: Any) -> Numbers:
    fields = {name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()}
    return Numbers(Scale(**scale), **fields)


def _ramps(z_scores: np.ndarray, knots: Any) -> np.ndarray:
    """(n_samples, bins): each rises from 0 to 1 across its bin."""
    return ((z_scores[:, None] - knots[:-1]) / np.diff(knots)).clip(0, 1)


class _NotNumericError(ValueError):
    pass


def _fit_column(column: pd.Series) -> Numbers | Categories:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return _fit_categories(column)
    try:
        values = _check_finite(column, _to_floats(column))
    except _NotNumericError as error:
        distinct = column.dropna().drop_duplicates()
        if pd.to_numeric(distinct.astype(object), errors="coerce").count() > max(
            len(distinct) / 2, _MIN_VALUES_TO_WARN
        ):
            message = f"column {column.name!r} is mostly numbers, but is read as categories: {error}"
            warnings.warn(f"{message}. Write NaN for a value that is not known.", stacklevel=2)
        return _fit_categories(column)
    missing = np.isnan(values)
    empty = bool(missing.all())
    scale = Scale.fit_robust(values[~missing])
    may_be_text = empty or column.dtype.kind == "O"
    return Numbers(scale, bool(missing.any()) and not empty, may_be_text, dates=_holds_dates(column))


def _downscale_embeddings(columns: list[Any], vectors: Vectors) -> None:
    """Scales embedding columns down in place, so that hundreds of them do not dominate the other columns."""
    if not isinstance(vectors, Collection) or not all(isinstance(x, Collection) for x in vectors):
        raise ValueError(f"vectors must hold a list of positions for each vector; got {vectors!r}")
    numeric = {position for position, column in enumerate(columns) if isinstance(column, Numbers)}
    widths = {}
    for vector in vectors:
        for position in vector:
            if position not in numeric or position in widths:
                raise ValueError(
                    f"vectors must list columns of numbers, each once, by position from 0; got {position!r}"
                )
            widths[int(position)] = len(vector)
    if len(widths) < len(columns):  # a table of embeddings alone needs no balancing
        for position, width in widths.items():
            scale = columns[position].scale
            deviation = scale.deviation * math.sqrt(max(width / _VECTOR_VARIANCE, 1))
            columns[position] = replace(columns[position], scale=replace(scale, deviation=deviation))


def _fit_categories(column: pd.Series) -> Categories:
    counts = (
        pd.Series(_to_strings(column)).value_counts().sort_index().sort_values(ascending=False, kind="stable")
    )
    kept = counts if len(counts) <= FEW_CATEGORIES else counts[counts > 1].head(MAX_CATEGORIES)
    if kept.sum() < len(column) / 2:
        warnings.warn(
            f"column {column.name!r} is read as categories, but has {len(counts)} values in "
            f"{len(column)} rows, so most are ignored. Drop an identifier, embed free text, and clear any "
            "text among numbers.",
            stacklevel=2,
        )
    return Categories(sorted(kept.index))


def _holds_dates(column: pd.Series) -> bool:
    return column.dtype.kind == "M" or pd.api.types.infer_dtype(column) in ("date", "datetime", "period")


def _to_floats(column: pd.Series) -> np.ndarray:
    """Returns float64, with NaN for missing values. Dates and durations become seconds."""
    kind = column.dtype.kind
    if kind == "c":
        raise ValueError(f"Complex data not supported: column {column.name!r}")
    if kind in "biuf":
        return column.to_numpy(np.float64, na_value=np.nan)
    if isinstance(column.dtype, pd.PeriodDtype):
        return _to_floats(column.dt.to_timestamp())
    if _holds_dates(column):
        return _to_floats(pd.to_datetime(column, utc=True) - pd.Timestamp(0, unit="s", tz=datetime.UTC))
    if kind == "m":
        return _to_floats(column.dt.total_seconds())
    cells = np.where(column.isna(), np.nan, column.to_numpy(object))
    try:
        return np.where(cells == "", np.nan, cells).astype(np.float64)
    except ValueError as error:
        raise _NotNumericError(error) from None
    except TypeError as error:
        raise TypeError(f"column {column.name!r}: {error}") from None


def _check_finite(column: pd.Series, values: np.ndarray) -> np.ndarray:
    if np.isinf(values).any():
        raise ValueError(f"column {column.name!r} holds infinity; write NaN for a value that is not known")
    return values


def _to_strings(column: pd.Series) -> np.ndarray:
    """Returns each cell as a string. 2.0 becomes "2", as one NaN makes pandas cast integers to floats."""
    codes, values = pd.factorize(column)
    names = [str(int(x)) if isinstance(x, float | np.floating) and x.is_integer() else str(x) for x in values]
    return np.array([*names, ""], dtype=object)[codes]


def _check_size(rows: int, inputs: int) -> None:
    if rows * inputs > MAX_CELLS:
        raise ValueError(f"{rows:,} rows of {inputs:,} inputs are too many; the limit is {MAX_CELLS:,} cells")
