import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tilefuse.chainzrule.columns import Columns, as_table
from tilefuse.chainzrule.scaling import LIMIT

pytestmark = pytest.mark.filterwarnings("error")
VALUES = np.random.default_rng(0).uniform(-1, 1, 100)
Z_SCORES = ((VALUES - VALUES.mean()) / VALUES.std())[:, None]


def encoded(training, new=None):
    columns = Columns.fit(pd.DataFrame({"x": training}))
    return columns.encode(pd.DataFrame({"x": training if new is None else new}))


@pytest.mark.parametrize("scale", [1e-300, 1, 1e300, 1.7e308])
def test_numbers_of_any_scale_are_standardised(scale):
    assert_allclose(encoded(VALUES * scale), Z_SCORES, atol=1e-6)


@pytest.mark.parametrize("values", [VALUES, VALUES[:5]], ids=["many", "few"])
def test_one_outlier_does_not_shrink_the_other_values(values):
    scores = encoded(np.append(values, 1e308))
    assert scores[:-1].std() > 0.4
    assert scores[-1] == LIMIT


def test_a_rare_value_in_a_nearly_constant_column_is_not_clipped():
    assert np.ptp(encoded([0] * 199 + [1e-9])) > 3


floats = st.lists(st.floats(allow_infinity=False), min_size=1, max_size=30)


@given(floats, floats)
def test_inputs_are_bounded_and_keep_their_order(training, new):
    new = np.sort(new)
    scores = encoded(training, new)
    assert (np.abs(scores) <= LIMIT).all()
    assert (np.diff(scores[~np.isnan(new), 0]) >= 0).all()


@pytest.mark.parametrize("value", [0.1, 1e308, np.nan, None])
def test_a_constant_column_encodes_to_zero(value):
    assert not encoded([value] * 30, [5, -1e308, np.nan]).any()


def test_missing_values_are_mean_imputed_with_an_indicator_if_seen_in_training():
    assert_array_equal(encoded([1, 3, np.nan]), [[-1, 0], [1, 0], [0, 1]])
    assert_array_equal(encoded([1, 3], [np.nan, 3]), [[0], [1]])


@pytest.mark.parametrize(
    "column",
    [
        pd.array([1, 3, None], "Int64"),
        pd.array([False, True, None], "boolean"),
        [False, True, None],
        ["1", "3", ""],
        pd.array(["1", "3", None], "string"),
        pd.to_datetime(["2020-01-01", "2020-01-03", None]),
        pd.to_datetime(["2020-01-01", "2020-01-03", None]).tz_localize("Asia/Tokyo"),
        pd.to_datetime(["2020-01-01", "2020-01-03", None]).date,
        pd.PeriodIndex(["2020-01", "2020-03", None], freq="M"),
        pd.to_timedelta([1, 3, None], unit="h"),
    ],
    ids=lambda column: str(pd.Series(column).dtype),
)
def test_each_kind_of_number(column):
    assert_allclose(encoded(column), [[-1, 0], [1, 0], [0, 1]])


@pytest.mark.parametrize("dtype", ["object", "string", "category"])
def test_missing_and_unseen_categories(dtype):
    training, new = pd.Series(["b", "a", None], dtype=dtype), ["a", "b", np.nan, "new"]
    assert_array_equal(encoded(training, new), [[0, 1, 0], [0, 0, 1], [1, 0, 0], [0, 0, 0]])


def test_numbered_categories_survive_becoming_floats():
    assert_array_equal(encoded(pd.Categorical([1, 2]), [2.0, np.nan]), [[0, 1], [0, 0]])


def test_an_identifier_is_ignored_with_a_warning():
    with pytest.warns(UserWarning, match="'x' is read as categories, but has 50 values"):
        assert_array_equal(encoded([f"id{i}" for i in range(50)]), np.zeros((50, 1)))


def test_text_among_numbers():
    with pytest.raises(ValueError, match=r"column 'x' held numbers in training.*'many'"):
        encoded([1, 3], ["many"])
    with pytest.warns(UserWarning, match="count as missing"):
        assert_array_equal(encoded(["1", "3"], ["3", "4+"]), [[1], [0]])


def test_bins_add_centred_ramps_between_the_quantiles():
    table = pd.DataFrame({"x": [0, 1, 2, 6, 10, np.nan], "flag": [0, 1] * 3})
    columns = Columns.fit(table, bins=2)
    ramps = np.array([[0, 0], [0.5, 0], [1, 0], [1, 0.5], [1, 1]])
    assert [x.width for x in columns.columns] == [4, 1]
    assert_allclose(columns.encode(table)[:, 2:4], [*(ramps - ramps.mean(0)), [0, 0]], atol=1e-6)
    assert Columns.fit(table, [[0]], bins=2) == Columns.fit(table, [[0]])


def test_infinity_is_refused():
    with pytest.raises(ValueError, match="column 'x' holds infinity"):
        encoded([1, 3], [np.inf])


def test_a_list_of_mixed_rows():
    table = as_table([[1, "a"], [3, "b"], [np.nan, np.nan]])
    assert_array_equal(Columns.fit(table).encode(table), [[-1, 0, 0, 1, 0], [1, 0, 0, 0, 1], [0, 1, 1, 0, 0]])


def test_too_large_a_table_is_refused(monkeypatch):
    monkeypatch.setattr("tilefuse.chainzrule.columns.MAX_CELLS", 8)
    with pytest.raises(ValueError, match="3 rows of 3 inputs are too many"):
        encoded(["a", "b", "c"])


def test_numbers_that_a_stray_word_turns_into_categories_get_a_warning():
    with pytest.warns(UserWarning, match=r"'bmi' is mostly numbers.*'\?'"):
        Columns.fit(pd.DataFrame({"bmi": [*map(str, range(15)), "?"] * 3}))


def test_a_column_of_only_unseen_categories_gets_a_warning():
    columns = Columns.fit(pd.DataFrame({"smokes": pd.Categorical([True, False])}))
    with pytest.warns(UserWarning, match="no cell of column 'smokes' is a category seen in training"):
        columns.encode(pd.DataFrame({"smokes": [0, 1] * 5}))


def test_a_date_column_accepts_iso_strings_but_not_numbers():
    dates = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=4)})
    columns = Columns.from_json(Columns.fit(dates).to_json())
    assert_array_equal(columns.encode(dates.astype(str)), columns.encode(dates))
    with pytest.raises(ValueError, match="'day' held dates in training"):
        columns.encode(dates.astype("int64"))
    with pytest.raises(ValueError, match="'day' held no dates in training"):
        Columns.fit(dates.astype("int64")).encode(dates)


def test_an_embedding_among_other_columns_has_a_total_variance_of_four():
    table = pd.DataFrame(np.random.default_rng(0).uniform(size=(100, 19)))
    variances = Columns.fit(table, [range(1, 17), [17, 18]]).encode(table).var(0)
    assert_allclose(variances, [1, *[0.25] * 16, 1, 1], rtol=1e-5)
    assert Columns.fit(table, [range(19)]) == Columns.fit(table)


@pytest.mark.parametrize("vectors", [[0, 1], [[0, 2]], [[0, 3]], [[0], [0]], [["x"]], None, iter([[0, 1]])])
def test_vectors_must_list_columns_of_numbers(vectors):
    with pytest.raises(ValueError, match="vectors must"):
        Columns.fit(pd.DataFrame({"x": [1, 2], "y": [3, 4], "z": ["a", "b"]}), vectors)
