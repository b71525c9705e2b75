from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from sklearn import metrics

from tests.support.tables import customers, save_encoder, sentences
from tilefuse.chainzrule import ChainzRuleClassifier
from tilefuse.chainzrule.tables import Reading, TableModel, TableWarning
from tilefuse.chainzrule.tables.dataset import Dataset
from tilefuse.chainzrule.tables.holdout import holdout_mask

pytestmark = pytest.mark.filterwarnings("ignore::tilefuse.chainzrule.tables.TableWarning")
FORMAT_1 = Path(__file__).parent / "format_1"
QUICK = {"hidden_layer_sizes": [4], "max_epochs": 2, "holdout": 0, "device": "cpu"}
NEW = customers(8, seed=1)


@pytest.fixture(scope="module")
def model():
    return TableModel.fit(customers(), "churn", **QUICK)


SAVED = {
    "reordered": NEW.iloc[:, ::-1].to_csv(index=False),
    "extra columns": NEW.assign(note="x", more=3).to_csv(),
    "no target": NEW.drop(columns="churn").to_csv(index=False),
    "empty target": NEW.assign(churn="").to_csv(index=False),
    "other case": NEW.rename(columns=str.upper).assign(CITY=NEW.city.str.upper()).to_csv(index=False),
    "other locale": NEW.to_csv(index=False, sep=";", decimal=","),
    "title": "New customers\n" + NEW.to_csv(index=False),
    "no header": NEW.to_csv(index=False, header=False),
    "no header or target": NEW.drop(columns="churn").to_csv(index=False, header=False),
    "last separator": NEW.assign(churn="").to_csv(index=False, header=False),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_new_file_gives_the_clean_predictions(model, file, form):
    pd.testing.assert_frame_equal(model.predict(file(SAVED[form])), model.predict(NEW))


@pytest.mark.parametrize("header", [True, False])
def test_one_row_alone_gives_its_prediction(model, file, header):
    path = file(NEW[:1].drop(columns="churn").to_csv(index=False, header=header, sep=";", decimal=","))
    pd.testing.assert_frame_equal(model.predict(path), model.predict(NEW)[:1], rtol=1e-12)


def test_a_model_from_a_file_with_no_header_reads_by_position(model, file):
    other = TableModel.fit(file(customers().to_csv(index=False, header=False)), 4, **QUICK)
    pd.testing.assert_frame_equal(other.predict(file(NEW.to_csv(index=False))), model.predict(NEW))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("age,cost,city\n30,5,Paris", "lacks 'price', which the model needs. It has 'cost'"),
        ("age,price,city,age\n30,5,Paris,31", "several columns called 'age'"),
        ("30,5", "has 2 columns.*needs the 4 of training"),
        (",30,5,Paris", "has an empty column"),
        ("age,price,city\nold,5,Paris", "line 2: 'old' in 'age' is not a number"),
        ("age;price;city\n30;1.234;Paris", "may be 1.234 or 1234"),
        ("age\tprice\tcity\n30\t1.234\tParis", "may be 1.234 or 1234"),
        ("7,30,5,Paris\n8,31,6,Rome\n9,32,7,Oslo", "line 1: 'Paris' in 'column 4' is not a class of 'churn'"),
        ("age,price,city\n30%,5,Paris", "'30%' in 'age' is unlike the training column"),
    ],
)
def test_a_new_file_that_does_not_fit_says_why(model, file, text, message):
    with pytest.raises(ValueError, match=message):
        model.predict(file(text))


def test_one_column_is_not_cut_at_its_commas(file):
    model = TableModel.fit(customers()[["price", "churn"]], "churn", **QUICK)
    expected = model.predict(pd.DataFrame({"price": [3.5, 4000.25]}))
    pd.testing.assert_frame_equal(model.predict(file("price\n3,5\n4000,25\n")), expected)
    with pytest.raises(ValueError, match="if the file has one column, give --separator tab"):
        model.predict(path := file("3,5\n4000,25\n"))
    pd.testing.assert_frame_equal(model.predict(path, reading=Reading(separator="tab")), expected)


def test_a_placeholder_may_stand_for_the_target(model, file):
    path = file(NEW.assign(churn="todo").to_csv(index=False, header=False))
    pd.testing.assert_frame_equal(model.predict(path), model.predict(NEW))


def test_similar_column_names_and_translated_booleans_are_matched(file):
    frame = customers().assign(member=[True, False] * 30, Age=np.arange(60) % 7, other=np.arange(60) % 5)
    frame = frame.rename(columns={"other": "age"})
    model = TableModel.fit(frame, "churn", **QUICK)
    saved = (
        frame.iloc[:, [5, 4, 2, 0, 1, 6]]
        .to_csv(index=False)
        .replace("True", "WAHR")
        .replace("False", "FALSCH")
    )
    pd.testing.assert_frame_equal(model.predict(file(saved)), model.predict(frame))


def test_out_of_distribution_rows_get_finite_predictions_and_warnings(model, file):
    path = file("age,price,city,churn\n30,1e300,Lima,Maybe\n,5,Paris,\n")
    with pytest.warns(TableWarning) as caught:
        result = model.predict(path, reading=Reading(decimal="."))
    assert np.allclose(result.probability_No + result.probability_Yes, 1)
    messages = " ".join(str(x.message) for x in caught)
    assert all(x in messages for x in ("none on line 3", "'price' is outside", "never saw 'Lima'", "'Maybe'"))
    assert (result.attrs["score"]["rows"], result.attrs["score"]["model"]["accuracy"]) == (1, 0)


def test_a_dataframe_keeps_its_index_and_its_label_type():
    frame = customers().assign(churn=lambda x: (x.churn == "Yes") * 10).set_axis(range(100, 160))
    result = TableModel.fit(frame, "churn", **QUICK).predict(frame)
    assert result.index.equals(frame.index)
    assert result.attrs["score"]["model"]["accuracy"] == pytest.approx(
        100 * (result.prediction == frame.churn).mean()
    )


def test_the_held_out_score_uses_rows_that_were_not_trained_on(monkeypatch):
    fits, fit = [], ChainzRuleClassifier.fit

    def spy(self, X, y, weights, vectors):
        fits.append((X, fit(ChainzRuleClassifier(**self.get_params()), X, y)))
        return fit(self, X, y)

    monkeypatch.setattr(ChainzRuleClassifier, "fit", spy)
    held_out = TableModel.fit(customers(), "churn", **QUICK | {"holdout": 0.25}).report["held_out"]
    (part, scored), (whole, _) = fits
    unseen = whole.drop(part.index)
    true, predicted = (customers().churn == "Yes")[unseen.index], scored.predict(unseen)
    assert (held_out["rows"], len(unseen), len(whole)) == (15, 15, 60)
    assert held_out["model"]["accuracy"] == pytest.approx(100 * metrics.accuracy_score(true, predicted))
    assert held_out["model"]["balanced_accuracy"] == pytest.approx(
        100 * metrics.balanced_accuracy_score(true, predicted)
    )
    probabilities = scored.predict_proba(unseen)[:, 1]
    assert held_out["model"]["auc"] == pytest.approx(metrics.roc_auc_score(true, probabilities))
    assert held_out["model"]["log_loss"] == pytest.approx(metrics.log_loss(true, probabilities))
    assert held_out["confusion"] == metrics.confusion_matrix(true, predicted).tolist()
    assert held_out["baseline"]["auc"] == 0.5
    assert held_out["baseline"]["accuracy"] == pytest.approx(100 * max(true.mean(), 1 - true.mean()))


def held_out_rows(frame, **roles):
    roles = {f"--{name}": x for name, x in roles.items()}
    data = Dataset.read(frame, "churn", roles=roles)
    return frame[holdout_mask(data, data.targets(), 0.2, 0)], data


def test_whole_groups_are_held_out_and_are_no_input():
    held_out, data = held_out_rows(customers().assign(shop=np.arange(60) % 10), group="shop")
    assert held_out.shop.value_counts().tolist() == [6, 6]
    assert "shop" not in [x.name for x in data.used]


def test_the_latest_rows_are_held_out():
    frame = customers().assign(day=[f"{28 - x % 20}/01/2024" for x in range(60)])
    assert sorted(set(held_out_rows(frame, time="day")[0].day)) == [f"{x}/01/2024" for x in range(25, 29)]


def test_a_class_that_only_held_out_rows_have_counts_as_wrong():
    frame = customers().assign(day=np.arange(60) / 2)
    frame.loc[57:, "churn"] = "Late"
    confusion = TableModel.fit(frame, "churn", time="day", **QUICK | {"holdout": 0.2}).report["held_out"][
        "confusion"
    ]
    assert (sum(confusion[0]), sum(row[0] for row in confusion)) == (3, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": "city", "time": "age"}, "give one of them"),
        ({"group": "same"}, "'same' is always the same"),
        ({"group": "churn"}, "--group and --target both name"),
        ({"time": "city"}, "is not a number; --time needs"),
        ({"time": "gap"}, "line 60: '' in 'gap' is missing"),
        ({"weight": "gap"}, "line 60: '' in 'gap' is no weight"),
        ({"class_weight": {"Maybe": 2}}, "a class of class_weight must be one of"),
    ],
)
def test_a_column_that_cannot_split_or_weigh_the_rows_is_refused(options, message):
    frame = customers().assign(same=1, gap=[*range(59), None])
    with pytest.raises(ValueError, match=message):
        TableModel.fit(frame, "churn", **QUICK | {"holdout": 0.2} | options)


@pytest.mark.parametrize("options", [{"weight": "w"}, {"class_weight": {"Yes": 9}}])
def test_weights_reach_the_estimator(options):
    frame = pd.DataFrame({"x": [1, 1, 2, 2] * 50, "y": ["No", "Yes"] * 100, "w": [1, 9] * 100})
    settings = QUICK | {"max_epochs": 10, "learning_rate": 0.05, "early_stopping": False, "ignore": "w"}
    fitted = TableModel.fit(frame, "y", **settings, **options)
    np.testing.assert_allclose(fitted.predict(frame).probability_Yes, 0.9, atol=0.04)


@pytest.mark.parametrize(
    ("name", "leak"),
    [
        ("churn", lambda x: x.churn.map({"Yes": "left", "No": "stayed"})),
        ("churn", lambda x: x.price.where(x.churn == "Yes")),
        ("price", lambda x: np.log(x.price)),
    ],
    ids=["renamed", "missing", "transformed"],
)
def test_a_column_that_gives_the_target_away_is_noted(name, leak):
    notes = TableModel.fit(customers(200).assign(later=leak), name, **QUICK).report["notes"]
    assert notes == [
        f"'later' alone predicts '{name}' almost perfectly. If it is not known before the target is, "
        "give it to --ignore."
    ]


def test_explanations_name_the_tables_columns_and_sum_to_the_prediction():
    frame = customers(200).assign(day=pd.date_range("2024-01-01", periods=200))
    frame["y"] = 5 * np.arange(200) + frame.age
    fitted = TableModel.fit(frame, "y", **QUICK | {"max_epochs": 8}, learning_rate=0.03)
    found, result = fitted.explain(frame), fitted.predict(frame, explain=2)
    assert list(found) == ["age", "price", "city", "churn", "day"]
    np.testing.assert_allclose(result.prediction - found.sum(axis=1), fitted._estimator.base_value_)
    assert result.reason_1[0] == f"day = 2024-01-01 ({found.day[0]:.3g})"
    assert list(result)[1:] == ["reason_1", "reason_2"]
    assert next(iter(fitted.report["importances"].items())) == ("day", pytest.approx(0.9, abs=0.1))


def test_a_classifiers_reasons_point_towards_the_predicted_class(model):
    result, towards_yes = model.predict(NEW), model._estimator.base_value_
    sign = np.where(result.prediction == "Yes", 1, -1)
    log_odds = np.log(result.probability_Yes / result.probability_No)
    np.testing.assert_allclose(model.explain(NEW).sum(axis=1), sign * (log_odds - towards_yes))


@pytest.mark.parametrize(
    ("cells", "new", "value"),
    [(["01/14/2021", "12/25/2021"], "03/04/2021", "2021-03-04"), (["1.000,5", "2.500"], "1.234", 1234)],
)
def test_what_a_new_file_leaves_open_is_read_as_in_training(file, tmp_path, cells, new, value):
    rows = "".join(f"{cell};{y}\n" for y, cell in enumerate(cells))
    TableModel.fit(file("x;y\n" + rows * 6), "y", **QUICK).save(tmp_path / "model")
    loaded = TableModel.load(tmp_path / "model")
    assert loaded.predict(file(f"x;z\n{new};a")).equals(loaded.predict(pd.DataFrame({"x": [value]})))


def test_a_value_half_again_the_largest_is_noted(model):
    (note,) = model.predict(NEW[:1].assign(price=1.5 * customers().price.max())).attrs["notes"]
    assert note.startswith("'price' is outside its training range")


def test_regression_is_scored_as_scikit_learn_scores_it():
    result = TableModel.fit(customers(), "price", **QUICK).predict(NEW)
    measures = {
        "r2": metrics.r2_score,
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
    }
    for name, predicted in {"model": result.prediction, "baseline": [customers().price.mean()] * 8}.items():
        assert result.attrs["score"][name] == pytest.approx(
            {k: f(NEW.price, predicted) for k, f in measures.items()}
        )


def test_prediction_requires_the_training_text_encoder(tmp_path, monkeypatch, file):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    texts, folder = sentences(40), save_encoder(tmp_path / "encoder")
    training = file("".join(f"{int('good' in x)}\t{x}\n" for x in texts), "train.tsv")
    TableModel.fit(training, 1, text_encoder=folder, **QUICK).save(tmp_path / "model")
    model = TableModel.load(tmp_path / "model")
    alone = file("\n".join(texts), "new.txt")
    expected = model.predict(training)
    assert expected.probability_1.nunique() == 40
    moved = folder.rename(tmp_path / "moved")
    with pytest.raises(ValueError, match="does not exist; give --text-encoder"):
        model.predict(alone)
    pd.testing.assert_frame_equal(model.predict(alone, text_encoder=moved), expected)
    with pytest.raises(ValueError, match="other vectors than the one in training"):
        model.predict(alone, text_encoder=save_encoder(folder, seed=1))


def test_an_uninformative_text_does_not_dominate_the_other_columns(monkeypatch, tmp_path):
    def noise(texts, *_, **__):
        return np.array([np.random.default_rng(list(x.encode())).normal(size=384) for x in texts])

    monkeypatch.setattr("tilefuse.chainzrule.text.embed", noise)
    frame = customers(400).assign(note=sentences(400))
    TableModel.fit(
        frame[:200], "churn", **QUICK | {"hidden_layer_sizes": [16], "max_epochs": 8}, learning_rate=0.01
    ).save(tmp_path / "m")
    assert TableModel.load(tmp_path / "m").predict(frame[200:]).attrs["score"]["model"]["accuracy"] > 85


def test_a_saved_model_predicts_the_same_bits(model, tmp_path):
    model.save(tmp_path / "model")
    loaded = TableModel.load(tmp_path / "model")
    assert loaded.predict(NEW).equals(model.predict(NEW))
    assert loaded.report == model.report


def test_a_failed_save_leaves_the_old_file(model, tmp_path, monkeypatch):
    (path := tmp_path / "model").write_text("old")
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.save(path)
    assert [x.read_text() for x in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path, data: path.write_bytes(data[:-9]), "or is damaged"),
        (lambda path, data: path.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]), "checksum"),
        (lambda path, data: path.write_bytes(data.replace(b"paris", b"parts")), "checksum"),
        (
            lambda path, data: path.write_bytes(data.replace(b'"format":"2"', b'"format":"3"')),
            "upgrade tilefuse",
        ),
        (lambda path, data: path.write_bytes(b""), "is not a model"),
        (lambda path, data: torch.save({"a": torch.ones(1)}, path), "is not a model"),
        (lambda path, data: save_file({"a": torch.ones(1)}, path), "holds tensors, but is not a model"),
    ],
)
def test_a_damaged_foreign_or_newer_file_is_refused(model, tmp_path, corrupt, message):
    model.save(path := tmp_path / "model")
    corrupt(path, path.read_bytes())
    with pytest.raises(ValueError, match=message):
        TableModel.load(path)


@pytest.mark.parametrize("task", ["classification", "ordinal", "regression"])
def test_a_model_in_format_1_predicts_as_it_did(task):
    """Fitted on synthetic rows. Never regenerate these files: they stand for users' saved models."""
    model = TableModel.load(FORMAT_1 / f"{task}.model")
    predictions = model.predict(FORMAT_1 / "rows.csv", explain=1)
    assert predictions.pop("reason_1").str.contains(" = ").all()
    pd.testing.assert_frame_equal(
        predictions, pd.read_csv(FORMAT_1 / f"{task}.csv"), rtol=1e-6, check_dtype=False
    )
