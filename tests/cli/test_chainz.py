import functools
import io
import json
import runpy
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from tests.support.tables import customers, save_encoder, sentences
from tilefuse.chainzrule.tables import TableModel

FIT = "chainz fit a.csv --target churn --out m --hidden 4 --epochs 2 --device cpu"
STUDY = "chainz study a.csv --target churn --model logistic-regression --fraction 0.3 --seeds 2 --trials 1"


@pytest.fixture(autouse=True)
def _table(command):
    customers().assign(id=range(500, 560)).to_csv("a.csv", index=False)


def files():
    return {x: x.read_bytes() for x in Path().rglob("*") if x.is_file()}


def test_fit_reports_the_columns_and_predict_is_accurate(command):
    customers(200).assign(id=range(500, 700)).to_csv("a.csv", index=False)
    status, output, _ = command("chainz fit a.csv --target churn --out m --epochs 12 --learning-rate 0.01")
    words = " ".join(output.split())
    assert status == 0
    assert "3 city category 'New York', 'Paris' and 'Tromsø' 5 id ignored an identifier" in words
    assert "classification of churn (No, Yes)" in words
    assert "on 40 held-out rows" in words
    assert "always the commonest class" in words
    assert all(x in words for x in ("AUC", "log loss", "true \\ predicted No Yes", "leading columns share"))
    (new := customers(100, seed=1)).to_csv("new.csv", index=False)
    status, output, errors = command("chainz predict m new.csv --keep age")
    result = pd.read_csv(io.StringIO(output))
    assert list(result) == ["age", "prediction", "probability_No", "probability_Yes"]
    assert result.age.equals(new.age)
    assert (right := (result.prediction == new.churn).sum()) >= 90
    assert f"accuracy {right}.0%" in errors
    assert f"{TableModel.load('m').report['tau']:.2f} in training" in errors


def test_options_reach_the_model_and_a_seed_repeats_it(command):
    line = f"{FIT} --json --overwrite --number id --ignore 2 --dreg 0.5 --batch-size 7 --order Yes,No"
    first, again, other = (json.loads(command(f"{line} --seed {seed}")[1]) for seed in (1, 1, 2))
    assert first == again
    assert first["tau"] != other["tau"]
    assert (first["task"], first["classes"], first["held_out"]["rows"]) == ("ordinal", ["Yes", "No"], 12)
    assert [x["kind"] for x in first["columns"]] == ["number", "ignored", "category", "number"]
    wanted = {"dreg": 0.5, "batch_size": 7, "max_epochs": 2, "hidden_layer_sizes": (4,)}
    assert wanted.items() <= TableModel.load("m")._estimator.get_params().items()


def test_each_kind_of_output_holds_the_same_values(command):
    assert "always the mean" in command(FIT.replace("churn", "price"))[1]
    printed = pd.read_csv(io.StringIO(command("chainz predict m a.csv")[1]))
    assert len(printed) == 60
    read_excel = functools.partial(pd.read_excel, engine="openpyxl")
    for name, read in {"p.csv": pd.read_csv, "p.tsv": pd.read_table, "p.xlsx": read_excel}.items():
        assert command(f"chainz predict m a.csv --out {name}")[:2] == (0, "")
        pd.testing.assert_frame_equal(read(name), printed)
    result = json.loads(command("chainz predict m a.csv --json")[1])
    pd.testing.assert_frame_equal(pd.DataFrame(result["predictions"]), printed)
    assert result["tau"] == result["training_tau"]


def test_formulas_and_control_characters_are_escaped(command):
    notes = ["=1+1", "@SUM(A1)", "-5", "-", "+a", "\x1b[2J"] * 10
    customers().assign(churn=["=A1", "=B1"] * 30, **{"=note": notes}).to_csv("a.csv", index=False)
    assert "\x1b" not in command(FIT)[1]
    result = pd.read_csv(io.StringIO(command("chainz predict m a.csv --keep =note")[1]))
    assert result["'=note"][:5].tolist() == ["'=1+1", "'@SUM(A1)", "-5", "-", "'+a"]
    assert set(result.prediction) <= {"'=A1", "'=B1"}
    raw = pd.read_csv(io.StringIO(command("chainz predict m a.csv --keep =note --no-escape")[1]))
    assert raw["=note"][:5].tolist() == notes[:5]
    command("chainz predict m a.csv --keep =note --out p.xlsx")
    sheet = openpyxl.load_workbook("p.xlsx").active
    assert [x.value for x in sheet["A"][:3]] == ["=note", "=1+1", "@SUM(A1)"]
    assert {x.data_type for x in sheet["A"] + sheet["B"]} == {"s"}


def test_a_workbook_gets_kept_numbers_as_numbers_and_codes_as_text(command):
    customers().assign(amount=["1.234,5", ""] * 30, code="007").to_csv("a.csv", index=False)
    command(FIT)
    command("chainz predict m a.csv --keep amount --keep code --out p.xlsx")
    rows = openpyxl.load_workbook("p.xlsx").active["A2:B3"]
    assert [[x.value for x in row] for row in rows] == [[1234.5, "007"], [None, "007"]]


def test_fit_draws_the_leading_columns_and_predict_gives_reasons(command):
    frame = customers(100).assign(shop=lambda x: x.index % 10, w=2, **{"$a^$": lambda x: x.churn + "!"})
    frame.to_csv("a.csv", index=False)
    options = "--plot p.png --group shop --weight w --class-weight balanced --estimators 2 --bins 4"
    status, output, _ = command(f"{FIT} {options} --learning-rate 0.05")
    assert status == 0
    assert "'$a^$' alone predicts 'churn'" in output
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")
    result = pd.read_csv(io.StringIO(command("chainz predict m a.csv --explain")[1]))
    assert list(result)[-3:] == ["reason_1", "reason_2", "reason_3"]
    assert result.filter(like="reason").sum(axis=1).str.contains(r"\$a\^\$ = (?:Yes|No)! \(\+").mean() > 0.9


def test_a_study_of_measurements_is_a_regression(command):
    line = STUDY.replace("churn", "price").replace("logistic-regression", "ridge")
    assert "Test R² in percent" in command(f"{line} --seeds 1")[1]


def test_free_text_goes_through_the_encoder(command, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    save_encoder("encoder")
    customers().assign(review=sentences(60)).to_csv("a.csv", index=False)
    assert f"Texts went through {tmp_path / 'encoder'}." in command(f"{FIT} --text-encoder encoder")[1]
    assert command("chainz predict m a.csv")[1].count("\n") == 61


def test_a_study_prints_its_table_and_saves_its_plots(command):
    status, output, _ = command(f"{STUDY} --seed 5 --out s")
    assert status == 0
    assert Path("s/study.txt").read_text() in output
    assert Path("s/accuracy.png").read_bytes().startswith(b"\x89PNG")
    runs = pd.read_csv("s/runs.csv")
    assert sorted(zip(runs.model, runs.seed, strict=True)) == [
        (model, seed) for model in ("chainzrule", "logistic-regression") for seed in (5, 6)
    ]
    result = json.loads(command(f"{STUDY} --seed 5 --seeds 1 --json")[1])
    assert [x["accuracy"] for x in result["runs"]] == pytest.approx(runs.accuracy[runs.seed == 5].tolist())
    assert result["table"]["rows"] == 60
    assert "already holds" in command(f"{STUDY} --out s")[2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (FIT, "m exists; name another file, or give --overwrite"),
        (f"{FIT} --out link --overwrite", "would overwrite a.csv"),
        (f"{FIT} --out b.csv", "names a table"),
        (f"{FIT} --out no/m", "cannot write"),
        (f"{FIT} --out .", "is a folder"),
        (f"{FIT} --overwrite --target 0", "columns 1 to 5"),
        (f"{FIT} --overwrite --hidden 4,x", "--hidden must"),
        (f"{FIT} --overwrite --holdout 1", "--holdout must"),
        (f"{FIT} --overwrite --dreg -1", "dreg must"),
        (f"{FIT} --overwrite --device tpu", "device"),
        (f"{FIT} --overwrite --task rank", "--task must"),
        (f"{FIT} --overwrite --encoding morse", "--encoding: unknown"),
        (f"{FIT} --overwrite --sheet 1", "--sheet is for xlsx and xls"),
        ("chainz predict m a.csv --out a.csv --overwrite", "would overwrite a.csv"),
        ("chainz predict m a.csv --out m --overwrite", "would overwrite m"),
        ("chainz predict m a.csv --out p.txt", "must end in"),
        ("chainz predict a.csv m", "a.csv is not a model"),
        (f"{STUDY} --target price", "--model must be one of"),
        (f"{FIT} --overwrite --plot a.csv", "--plot"),
        (f"{FIT} --overwrite --class-weight even", "--class-weight must"),
        (f"{STUDY} --model tree --out s", "--model must be one of"),
        (f"{STUDY} --fraction 5", "--fraction must"),
        (f"{STUDY} --out a.csv", "must name a folder"),
    ],
)
def test_a_usage_error_names_its_cause_and_changes_nothing(command, line, message):
    Path("m").write_text("an earlier model")
    Path("link").symlink_to("a.csv")
    before = files()
    status, _, error = command(line)
    assert (status, files()) == (2, before)
    assert message in error


def test_divergence_names_its_cause_and_saves_nothing(command):
    status, _, error = command(f"{FIT} --learning-rate 1e6")
    assert (status, list(files())) == (1, [Path("a.csv")])
    assert "learning_rate=1e+06 is too high" in error


def test_the_example_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fit_a_spreadsheet.py"))
    assert [line.split()[1:3] for line in capsys.readouterr().out.splitlines()[-2:]] == [
        ["A", "yes"],
        ["B", "no"],
    ]
