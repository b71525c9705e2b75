"""Numbers, dates and categories, and which of them a column or a target holds."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tables import sentences
from tilefuse.chainzrule.tables import Reading
from tilefuse.chainzrule.tables.dataset import Dataset
from tilefuse.chainzrule.tables.dates import read_dates
from tilefuse.chainzrule.tables.kinds import infer_kind
from tilefuse.chainzrule.tables.numbers import read_numbers
from tilefuse.chainzrule.tables.table import Table


def column(cells, separator=";", beside="1", **reading):
    """The first column of a table, with a | between its cells."""
    rows = np.array([[x, beside] for x in cells.split("|")], object)
    return Table(
        "t", ["x", "z"], ["x", "z"], rows, np.arange(len(rows)) + 2, separator, Reading(**reading), []
    )


@pytest.mark.parametrize(
    ("table", "values"),
    [
        (column("1,234.5|1,234|.5|1,23,456"), [1234.5, 1234, 0.5, 123456]),
        (column("1.234,5|1.234|1\u202f234,5|,5"), [1234.5, 1234, 1234.5, 0.5]),
        (column("1'234.5|+3|1e-3|１２"), [1234.5, 3, 0.001, 12]),  # noqa: RUF001
        (column("(12)|12-|−12|-$12|$(12)|($12)"), [-12] * 6),
        (column("12,5 %|7%|0"), [0.125, 0.07, 0]),
        (column("3 €|EUR 4|5"), [3, 4, 5]),
        (column("3 kg|4kg"), [3, 4]),
        (column("68 m2|45 m²"), [68, 45]),
        (column("24 years|1 year"), [24, 1]),
        (column("4 days 18:00:00|1 day, 6:00:00|-1 days +18:00:00"), [4.75, 1.25, -0.25]),
        (column("$20,000|$21,000", ","), [20000, 21000]),
        (column("1||NA|n/a|None|-|?|#DIV/0!"), [1, *[np.nan] * 7]),
        (column("1,234|0,125"), [1.234, 0.125]),
        (column("1,234", beside="2,5"), [1.234]),
        (column("1,234", beside="2.5"), [1234]),
        (column("1.234", beside="2,5"), [1234]),
        (column("1.234|500", ","), [1.234, 500]),
        (column("1.234|2.000", "\t"), [1.234, 2]),
        (column("1.234", decimal=","), [1234]),
    ],
)
def test_numbers(table, values):
    np.testing.assert_array_equal(read_numbers(table, 0, "")[0], values)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (column("5|1,234", ","), "line 3: '1,234' in 'x' may be 1234 or 1.234; give --decimal"),
        (column("1,234 €"), "may be 1234 or 1.234"),
        (column("5 m|6 m|7 ms"), "'7 ms' in 'x' is unlike"),
        (column("1.234"), "may be 1.234 or 1234"),
        (column("1.234|500", "\t"), "may be 1.234 or 1234"),
        (column("1.5|2.5|3,5"), "line 4: '3,5' in 'x' is not a number with '.'"),
        (column("1,5", decimal="."), "as --decimal says"),
        (column("5%|6%|7"), "line 4: '7' in 'x' is unlike the other numbers, which are in '%'"),
        (column("5|6|10²"), "'10²' in 'x' is unlike"),
        (column("$5|$6|€7"), "'€7' in 'x' is unlike"),
        (column("5|6|7k"), "'7k' in 'x' is unlike the other numbers, which have no unit"),
        *[(column(f"1|{x}"), "line 3.*is not a number") for x in ("1e999", "<5", "1-2", "1 2", "(1", "--1")],
    ],
)
def test_ambiguous_or_invalid_numbers_are_refused(table, message):
    with pytest.raises(ValueError, match=message):
        read_numbers(table, 0, "")


@given(st.lists(st.integers(-(10**12), 10**12), min_size=1), st.sampled_from([",.", ".,", " ,", "'."]))
def test_amounts_round_trip_in_any_locale(cents, marks):
    cells = "|".join(f"{x / 100:,.2f}".translate(str.maketrans(",.", marks)) for x in cents)
    assert read_numbers(column(cells), 0, "")[0].tolist() == [x / 100 for x in cents]


@pytest.mark.parametrize(
    "table",
    [
        column("2024-02-01|2024-03-15 18:00"),
        column("2024/2/1|2024-03-15T20:00:00+02:00"),
        column("01/02/2024|15/03/2024 18:00"),
        column("2/1/24|3/15/24 6:00 PM"),
        column("01.02.2024|15.03.2024 18:00:00"),
        column("02.01.2024|03.15.2024 18:00"),
        column("20240201|2024-03-15 18:00"),
        column("Feb-24|2024-03-15 18:00"),
        column("1 Feb 2024|March 15, 2024 18:00"),
        column("01-Feb-24|Fri, 15 Mar 2024 18:00:00 GMT"),
        column("01/02/2024|2024-03-15 18:00", dates="dmy"),
    ],
)
def test_dates(table):
    assert read_dates(table, 0, "").tolist() == [19754, 19797.75]


def test_times_of_day():
    np.testing.assert_array_equal(
        read_dates(column("06:00|12:00 AM|6:00 pm|NA"), 0, ""), [0.25, 0, 0.75, np.nan]
    )


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (
            "01/01/2024|01/02/2024",
            "line 3: '01/02/2024' in 'x' may have the day or the month first; give --dates",
        ),
        ("13/02/2024|14/02/2024|02/15/2024", "line 4.*not a date in the order dmy"),
        ("2024-02-01|2024-02-30", "line 3.*not a date"),
        ("2024-02-01|45403", "line 3.*not a date"),
    ],
)
def test_ambiguous_or_invalid_dates_are_refused(cells, message):
    with pytest.raises(ValueError, match=message):
        read_dates(column(cells), 0, "")


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("x", [*range(7, 300, 7), "4o"], "number"),
        ("x", [*range(5), *["not measured"] * 50], "number"),
        ("x", [f"{x} kg" for x in range(30)], "number"),
        ("x", [f"2024-01-{x:02}" for x in range(1, 30)], "date"),
        ("x", [0, 1, 2, "3+"] * 8, "category"),
        ("x", [2, 3, 4, "5more"] * 8, "category"),
        ("x", ["< 1 year", "2 years", "3 years", "4 years", "10+ years"] * 6, "category"),
        ("x", [*[0, 1, 2, "NA"] * 8, "l"], "number"),
        ("x", ["0", "5%", "10%"] * 8, "number"),
        ("x", ["0", "2 kg", "3 kg", "4 kg"] * 8, "number"),
        ("x", ["2 kg", "3 kg", "4 kg", "unknown"] * 8, "number"),
        ("x", [x if x % 3 else f"PC {x}" for x in range(17000, 17090)], "ignored"),
        ("x", [x if x % 3 else f"EUR {x}" for x in range(17000, 17090)], "number"),
        ("x", ["None", "NA", "some"] * 10, "category"),
        ("x", ["1st", "2nd", "3rd"] * 10, "category"),
        ("x", ["I do not agree", "I agree with it"] * 15, "category"),
        ("store_id", [3, 7, 9] * 10, "category"),
        ("zip", [10115, 20095] * 10, "category"),
        ("lines of code", range(7, 300, 7), "number"),
        ("item code", range(107, 400, 7), "ignored"),
        ("x", range(20210101, 20210130), "date"),
        ("x", range(20210101, 20210140), "number"),
        ("x", [f"{x}-21" for x in ("Jan", "Feb", "Mar")] * 9, "date"),
        ("x", [f"{x} m2" for x in range(30)], "number"),
        ("x", [f"{x} days 17:50:25" for x in range(30)], "number"),
        ("index", [x / 7 for x in range(30)], "number"),
        ("paid", range(7, 300, 7), "number"),
        ("x", sentences(30), "text"),
        ("x", [f"这家餐厅的服务非常好{chr(0x4E00 + x)}" for x in range(30)], "text"),
        ("PassengerId", range(7, 300, 7), "ignored"),
        ("x", range(1, 30), "ignored"),
        ("x", [f"C-{x}" for x in range(30)], "ignored"),
        ("x", ["a"] * 30, "ignored"),
        ("x", [""] * 30, "ignored"),
    ],
)
def test_a_columns_kind(name, cells, kind):
    assert infer_kind(name, np.array([str(x) for x in cells], object))[0] == kind


def dataset(labels, **options):
    return Dataset.read(pd.DataFrame({"x": np.arange(len(labels)) % 7, "y": labels}), "y", **options)


@pytest.mark.parametrize(
    ("labels", "options", "task", "classes"),
    [
        (["None", "NA", "Mild", ""] * 5, {}, "classification", ["Mild", "NA", "None"]),
        (["Yes", "Yes", "yes ", "No", "NO", "No"] * 3, {}, "classification", ["No", "Yes"]),
        (["<=50K", ">50K", ">50K", ">50K."] * 5, {}, "classification", ["<=50K", ">50K"]),
        (pd.Categorical(["b", "a"] * 6, ["b", "a"], True), {"task": "ordinal"}, "ordinal", ["b", "a"]),
        (["aa", "Aa", "+", "-"] * 5, {}, "classification", ["+", "-", "Aa", "aa"]),
        (["10", "2", "2", "2.0", "-1", "NA"] * 4, {}, "classification", ["-1", "2", "10"]),
        (["0.000e+00", "1.000e+00"] * 6, {}, "classification", ["0.000e+00", "1.000e+00"]),
        (range(100, 130), {}, "regression", []),
        ([0.5, 1.5, 2.5] * 10, {}, "regression", []),
        ([1, 2, 3] * 10, {"task": "regression"}, "regression", []),
        ([10, 2, 3] * 10, {"task": "ordinal"}, "ordinal", ["2", "3", "10"]),
        (["Low", "High", "Mid"] * 5, {"order": ["low, mid, high"]}, "ordinal", ["Low", "Mid", "High"]),
        (["a,b", "c"] * 5, {"order": ["c", "a,b"]}, "ordinal", ["c", "a,b"]),
        (["1", "2", "3+"] * 5, {"task": "classification"}, "classification", ["1", "2", "3+"]),
    ],
)
def test_the_task_and_its_classes(labels, options, task, classes):
    data = dataset(labels, **options)
    assert (data.target.kind, list(data.target.classes)) == (task, classes)
    assert task == "regression" or set(data.targets()) == set(range(len(classes)))


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([0, 1] * 6 + ["l"], {}, "line 13: 'l' in 'y' is not a number.*--task classification"),
        (["a", "b"] * 6, {"task": "regression"}, "line 1: 'a' in 'y' is not a number"),
        (["a", "b"] * 6, {"task": "ordinal"}, "needs --order"),
        (["a", "b", "c"] * 4, {"order": ["a,b"]}, "line 3: 'c' in 'y' is not in --order"),
        (["a", "b"] * 6, {"order": ["a,b,a"]}, "each class once"),
        (["a"] * 12, {}, "always 'a'"),
        (["a", "b"] * 3, {}, "has 6 rows.*needs 10"),
        (sentences(12), {}, "too many for classes"),
        (["a", "b"] * 6, {"kinds": {"ignored": ["x"]}}, "no column to learn from"),
        (["a", "b"] * 6, {"kinds": {"text": ["y"]}}, "--text and --target both name 'y'"),
    ],
)
def test_a_target_that_cannot_be_learned_is_refused(labels, options, message):
    with pytest.raises(ValueError, match=message):
        dataset(labels, **options)


def test_a_likely_typo_and_a_copy_of_the_target_are_noted():
    labels = ["a", "b"] * 12
    frame = pd.DataFrame({"city": ["Oslo"] * 12 + ["Rome"] * 11 + ["Olso"], "again": labels, "y": labels})
    data = Dataset.read(frame, "y")
    assert data.table.notes == [
        "'Olso' in 'city' (line 24) is kept apart from 'Oslo'; correct it if it is a typo."
    ]
    assert (data.columns[1].kind, data.columns[1].remark) == ("ignored", "a copy of the target")


@pytest.mark.parametrize(
    ("name", "cells", "note"),
    [
        ("x", ["0", "1", "3+"] * 4, "Read 'x' as categories: it has '3+' among a few numbers. --number"),
        ("zip", [10115, 20095] * 6, "Read 'zip' as categories: named as codes. --number"),
        ("x", range(20210101, 20210113), "Read 'x' as dates: written as year, month and day. --number"),
        ("day", range(1, 13), "Ignored 'day' (counts the rows); --number"),
        ("id", range(50, 62), "Ignored 'id' (an identifier); --number"),
        ("", [3, 1, 2] * 4, "Ignored 'column 1' (has no name); --number"),
        ("x", ["01/20/35", "02/24/66"] * 6, "Two-digit years in 'x' are read as 1950 to 2049"),
    ],
)
def test_a_weak_guess_is_noted_with_the_way_to_change_it(name, cells, note):
    data = Dataset.read(pd.DataFrame({name: cells, "z": [0.5, 1, 2] * 4, "y": ["a", "b"] * 6}), "y")
    assert [x[: len(note)] for x in data.table.notes] == [note]


def test_durations_keep_their_sign_and_length():
    seconds = np.array([-90, 0.25, 4e7, 3600] * 3)
    data = Dataset.read(pd.DataFrame({"x": pd.to_timedelta(seconds, "s"), "y": ["a", "b"] * 6}), "y")
    np.testing.assert_allclose(data.inputs(None)["1 x"], seconds / 86400)
