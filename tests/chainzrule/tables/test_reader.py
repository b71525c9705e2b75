"""A messy file gives the same data as its clean form, or an error that names the cause."""

import csv
import datetime
import io
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
import xlwt
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tables import customers
from tilefuse.chainzrule.tables import Reading, table
from tilefuse.chainzrule.tables.dataset import Dataset
from tilefuse.chainzrule.tables.reader import read_table

FRAME = customers(24)
CLEAN = FRAME.to_csv(index=False)
HEADER, BODY = CLEAN.split("\n", 1)
SUMS = f"{FRAME.age.sum()},{FRAME.price.sum():.2f}"


def read_data(source, target="churn", **reading):
    data = Dataset.read(source, target, reading=Reading(**reading))
    return data.inputs(None).to_numpy().tolist(), [data.target.classes[x] for x in data.targets()]


def with_line(number, line, text=CLEAN):
    lines = text.split("\n")
    return "\n".join([*lines[: number - 1], line, *lines[number - 1 :]])


EXPECTED = (
    [[a, p, c.lower()] for a, p, c in zip(FRAME.age, FRAME.price, FRAME.city, strict=True)],
    list(FRAME.churn),
)
SAVED = {
    "clean": CLEAN,
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "Excel's hint": "sep=:\n" + CLEAN.replace(",", ":"),
    "all quoted": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "currency": FRAME.assign(price=FRAME.price.map("${:,.2f}".format)).to_csv(index=False),
    "padded": CLEAN.replace(",", " ,  ").replace("churn", "Churn\u00a0"),
    "titles": "Customers, all of them\nExported:,2024-05-01\n\n" + CLEAN,
    "padded title": "Customers,,,\n,,,\n" + CLEAN,
    "groups": "person,person,place,\n" + CLEAN,
    "comments": "# made by a script, today\n" + with_line(5, "# checked"),
    "numpy's header": "# " + CLEAN,
    "empty rows": with_line(4, ",,,\n") + "\n\n,,,\n",
    "empty columns": "".join(f",{x},,\n" for x in CLEAN.splitlines()),
    "index": FRAME.to_csv(),
    "R's row names": FRAME.set_axis(range(1, 25)).to_csv(sep="\t", index_label=False),
    "header again": with_line(9, HEADER),
    "total": CLEAN + f"Total,{FRAME.price.sum()},,\n",
    "subtotal": with_line(9, "Subtotal,5,,"),
    "total with no label": CLEAN + f"{SUMS},,Yes\n",
    "footnote": CLEAN + "\nSource: the shop\n",
    "no target": with_line(3, "30,1.5,Paris,") + "31,2.5,Paris,#N/A\n",
    "mixed case": CLEAN.replace("Paris", "PARIS", 1),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_gives_the_clean_data(file, form):
    assert read_data(file(SAVED[form])) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [BODY, "Customers\n\n" + BODY, BODY.replace("\n", ",\n"), BODY.replace(",", ";").replace(".", ",")],
    ids=["clean", "title", "last separator", "decimal commas"],
)
@pytest.mark.parametrize("position", ["4", "-1"])
def test_a_file_with_no_header_gives_the_clean_data(file, text, position):
    assert read_data(file(text), position) == EXPECTED


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(file, encoding):
    path = file(CLEAN, encoding=encoding)
    with pytest.raises(ValueError, match=f"is not utf-8 text.*--encoding {encoding}"):
        read_data(path)
    assert read_data(path, encoding=encoding) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (with_line(7, "3O,1.5,Paris,No"), "line 7: '3O' in 'age' is"),
        (with_line(7, "30,1..5,Paris,No"), "line 7: '1..5' in 'price' is not a number; correct"),
        (with_line(7, "30,inf,Paris,No"), "line 7: 'inf' in 'price' is not a finite number"),
        (with_line(7, "30,1,5,Paris,No"), "line 7 has 5 cells and the header has 4.*quotes"),
        (with_line(7, "30,1,5,Paris,No").replace("\n", ",\n"), "line 7 has 6 cells"),
        (with_line(7, "30,Paris,No"), "line 7 has 3 cells and the header has 4"),
        (CLEAN + "30,1", "line 26 has 2 cells"),
        (with_line(3, '30,1,"New\nYork",No', with_line(7, "x,1,Paris,No")), "line 9: 'x'"),
        (with_line(7, '30,1,"Paris,No'), "line 7: a quote mark"),
        (with_line(7, '30,1,"Paris,No\n30,1,Paris",No'), "line 7: a quote mark"),
        (with_line(7, "30,1,Paris\0,No"), "line 7 holds a NUL"),
        (CLEAN.replace("churn", "churned"), "no column 'churn'. Did you mean 'churned'"),
        (CLEAN.replace("city", "churn"), "columns 3 and 4 .* give the position"),
        (CLEAN.replace(",", ":"), "reads as one column.*--separator"),
        (BODY, "no header: give a position from 1 to 4"),
        (HEADER, "no rows"),
        ("", "is empty"),
        (",,\n \n", "is empty"),
    ],
    ids=lambda x: x[-30:],
)
def test_the_error_names_the_line_and_the_cause(file, text, message):
    with pytest.raises(ValueError, match=message):
        read_data(file(text))


@pytest.mark.parametrize("first", ["0,1,2,3", "2019,2020,2021,2022", "3,oops,1,1"])
def test_an_ambiguous_first_row_needs_an_option(file, first):
    path = file(first + "\n" + "5,1,7,0\n2,8,3,1\n" * 6)
    with pytest.raises(ValueError, match=r"line 1 may be a header or data.*--header or --no-header"):
        read_table(path)
    assert [len(read_table(path, Reading(header=x))) for x in (True, False)] == [12, 13]


@pytest.mark.parametrize(("first", "rows"), [("colour,kind\n", 12), ("", 12), (",a\n", 13)])
def test_a_header_is_detected_above_categorical_columns(file, first, rows):
    assert len(read_table(file(first + "red,a\nblue,b\n" * 6))) == rows


def test_a_sparse_first_row_is_data(file):
    assert read_table(file("7,,,\n" + BODY)).cells[0].tolist() == ["7", "", "", ""]


def test_a_category_called_total_or_average_is_data(file):
    text = "grade,x,y\n" + "average,1,a\ntotal,2,b\ngood,3,a\n" * 4 + "average,4,\n"
    assert len(read_table(file(text))) == 13


@pytest.mark.parametrize(
    ("foot", "rows"),
    [("Max,,5\nBo,4,5", 7), ("Min Li,,5", 6), ("Mean Joe,,5\nBo,4,5", 7), ("Min,,5\nMax,,9\nMean,,7", 5)],
)
def test_a_person_called_max_is_not_a_summary(file, foot, rows):
    assert len(read_table(file("name,x,y\n" + "Al,3,4\n" * 5 + foot))) == rows


def test_names_that_are_numbers_are_not_taken_for_data(file):
    assert read_data(file("0,1,2,3\n" + BODY), "3") == EXPECTED
    with pytest.raises(ValueError, match="may be a header or data: it has numbers, but 'city' is not among"):
        read_data(file("400,410.5,city,churn\n" + BODY), "-1")


def test_skipped_lines_are_noted(file):
    notes = read_table(file("Customers\n" + with_line(4, "") + "Total,9,,\n")).notes
    assert notes == [
        "Skipped the empty line 5.",
        "Skipped line 1, above the table.",
        "Skipped the totals on line 28.",
    ]


def test_columns_of_one_name_keep_their_order(file):
    assert read_table(file("x,x,y\n1,2,3\n")).names == ["x", "x (2)", "y"]


@pytest.mark.parametrize(
    "texts", [['" It is', "plain", 'over "', 'a 5" nail'], ['"Good" it is not', "fine, really", "'", '"']]
)
def test_stray_quotes_in_a_tsv_stay_in_their_rows(file, texts):
    path = file("".join(f"{label}\t{text}\n" for label, text in enumerate(texts)), "table.tsv")
    assert read_table(path).cells[:, 1].tolist() == texts


@given(
    st.lists(st.text('ab ,;"\n\té', min_size=1).map(lambda x: f"a{x}b"), min_size=1, max_size=6),
    st.sampled_from(",;"),
)
def test_any_text_that_is_properly_quoted_round_trips(file, texts, separator):
    csv.writer(out := io.StringIO(), delimiter=separator).writerows([("n", "text"), *enumerate(texts)])
    assert read_table(file(out.getvalue())).cells[:, 1].tolist() == texts


@pytest.mark.parametrize(
    ("limit", "name"), [("MAX_BYTES", "a.csv"), ("MAX_CELLS", "a.csv"), ("MAX_CELLS", "a.xlsx")]
)
def test_a_table_past_a_limit_is_refused(tmp_path, monkeypatch, limit, name):
    (FRAME.to_csv if name == "a.csv" else FRAME.to_excel)(tmp_path / name)
    monkeypatch.setattr(table, limit, 99)
    with pytest.raises(ValueError, match="past the limit"):
        read_table(tmp_path / name)


def workbook(path, rows, edit=lambda sheet: None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    edit(book.active)
    book.save(path)
    return path


def test_a_workbooks_table_is_found_among_its_sheets(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as writer:
        pd.DataFrame(["Read me"]).to_excel(writer, sheet_name="Notes", index=False, header=False)
        FRAME.to_excel(writer, sheet_name="Data", index=False, startrow=3, startcol=2)
        FRAME[:12].to_excel(writer, sheet_name="Old", index=False)
        writer.sheets["Data"]["A1"] = "Customers"
    assert read_data(path) == read_data(path, sheet="2") == EXPECTED
    assert "Read sheet 'Data', and not 'Old'; --sheet chooses." in read_table(path).notes
    assert read_data(path, sheet="old")[1] == EXPECTED[1][:12]
    with pytest.raises(ValueError, match="no sheet 'New'; it has 'Notes', 'Data' and 'Old'"):
        read_data(path, sheet="New")


def test_a_workbooks_cells_keep_their_values(tmp_path):
    rows = [
        ["a", "b", "c", "d"],
        [1.234, datetime.date(2024, 2, 1), "x", "#N/A"],
        [500, datetime.time(9), None, True],
    ]
    path = workbook(tmp_path / "a.xlsx", rows, lambda sheet: sheet.merge_cells("C2:C3"))
    assert read_table(path).cells.tolist() == [
        ["1.2340", "2024-02-01", "x", ""],
        ["500", "09:00:00", "x", "True"],
    ]


def test_a_workbook_that_cannot_be_read_says_why(tmp_path, file):
    with pytest.raises(ValueError, match="formula in B2 has no stored value"):
        read_table(workbook(tmp_path / "a.xlsx", [["a", "b"], [1, "=A2*2"]]))
    with pytest.raises(ValueError, match="past the limit"):
        read_table(workbook(tmp_path / "a.xlsx", [[1, 2]], lambda sheet: sheet.cell(10**6, 9000, "x")))
    with pytest.raises(ValueError, match="is not a workbook"):
        read_table(file(CLEAN, "a.xlsx"))
    with pytest.raises(ValueError, match="must be CSV, TSV, xlsx, xls or parquet"):
        read_table(file("", "a.ods"))


def test_a_workbook_with_an_empty_fill_is_read(tmp_path):
    FRAME.to_excel(tmp_path / "a.xlsx", index=False)
    with zipfile.ZipFile(tmp_path / "a.xlsx") as old, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"</fills>", b"<fill/></fills>"))
    assert read_data(tmp_path / "b.xlsx") == EXPECTED


def save(frame, path):
    if path.suffix == ".parquet":
        frame.to_parquet(path)
    elif path.suffix == ".xls":
        sheet = (book := xlwt.Workbook()).add_sheet("data")
        for (row, column), value in np.ndenumerate(np.vstack([frame.columns, frame.to_numpy(object)])):
            sheet.write(row, column, value)
        book.save(path)
    else:
        frame.to_csv(path, index=False)


@pytest.mark.parametrize("name", ["a.parquet", "a.xls", "a.csv.gz", "a.csv.bz2", "a.csv.xz", "a.zip"])
def test_each_format_gives_the_clean_data_or_names_the_damage(tmp_path, monkeypatch, name):
    save(FRAME, path := tmp_path / name)
    assert read_data(path) == EXPECTED
    with monkeypatch.context() as patch:
        patch.setattr(table, "MAX_CELLS", 90)
        with pytest.raises(ValueError, match="past the limit"):
            read_table(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match=f"{name} (cannot be read|is not a)"):
        read_table(path)


def test_the_size_limit_applies_to_the_unpacked_text(tmp_path, monkeypatch):
    save(pd.DataFrame({"x": [1] * 5000}), tmp_path / "a.csv.gz")
    monkeypatch.setattr(table, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="past the limit"):
        read_table(tmp_path / "a.csv.gz")


def test_a_parquet_file_keeps_its_categories_and_its_named_index(tmp_path):
    FRAME.assign(shop=pd.Categorical(["1", "2"] * 12)).set_index("age").to_parquet(tmp_path / "a.parquet")
    columns = Dataset.read(tmp_path / "a.parquet", "churn").columns
    assert [(x.name, x.kind) for x in columns][::3] == [("age", "number"), ("shop", "category")]


def test_a_dataframe_gives_the_same_data():
    assert read_data(FRAME) == read_data(pd.DataFrame(FRAME.to_numpy()), 3) == EXPECTED
