import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import Ridge

from tilefuse.chainzrule.base import NetworkEstimator
from tilefuse.chainzrule.columns import Columns
from tilefuse.chainzrule.study import MODELS, Study, running, study
from tilefuse.chainzrule.study.models import Model
from tilefuse.chainzrule.study.report import FILES
from tilefuse.chainzrule.study.significance import paired_tests, seeds_for_wilcoxon
from tilefuse.chainzrule.study.splits import split


@pytest.fixture(autouse=True)
def _small_models(monkeypatch):
    factory = Model.factory

    def small(model, task):
        def create(**settings):
            estimator = factory(model, task)(**settings)
            if isinstance(estimator, NetworkEstimator):
                return estimator.set_params(hidden_layer_sizes=(32,), max_epochs=3)
            return estimator.set_params(n_estimators=5) if hasattr(estimator, "n_estimators") else estimator

        return factory(model, task) and create

    monkeypatch.setattr(Model, "factory", small)


@pytest.fixture
def data():
    generator = np.random.default_rng(0)
    y = generator.integers(2, size=80)
    with_nans = np.where(generator.random(80) < 0.2, np.nan, generator.normal(size=80))
    columns = {"signal": 1e6 * (4 * y + generator.normal(size=80)), "with_nans": with_nans}
    return pd.DataFrame(columns | {"text": generator.choice(["a", "b"], 80)}), np.array(["no", "yes"])[y]


@pytest.mark.filterwarnings("ignore:no cell of column")
def test_no_model_learns_anything_from_a_test_row(data, monkeypatch):
    """With other cells and labels in the test rows, every model's predictions are unchanged."""
    table, labels = data
    parts = split((labels == "yes").astype(int), 0, 1.0)
    fitted, tune = [], running.tune
    monkeypatch.setattr(running, "split", lambda *arguments: parts)
    monkeypatch.setattr(running, "tune", lambda *arguments: fitted.append(tune(*arguments)) or fitted[-1])
    clean = study(table, labels, seeds=1, fractions=[1], trials=2).runs
    corrupted, flipped = table.copy(), labels.copy()
    corrupted.loc[parts.test, ["with_nans", "text"]] = -1e9, "new"
    flipped[parts.test] = np.where(labels[parts.test] == "no", "yes", "no")
    dirty = study(corrupted, flipped, seeds=1, fractions=[1], trials=2).runs

    def outputs(x):
        rows = table if x.columns is None else x.columns.encode(table)
        return getattr(x.estimator, "predict_proba", x.estimator.predict)(rows)

    for first, second in zip(fitted[: len(clean)], fitted[len(clean) :], strict=True):
        assert (first.settings, first.columns) == (second.settings, second.columns)
        np.testing.assert_array_equal(outputs(first), outputs(second))
    assert clean["accuracy"].min() > 75 > dirty["accuracy"].max()
    assert list(clean["model"][clean["tail_ratio"].isna()]) == ["svm", "random-forest", "xgboost"]


def test_regression_is_scored_by_r2_at_any_scale(data, tmp_path):
    table, _ = data
    y = table["signal"] * 1e9 + np.random.default_rng(1).normal(size=80) * 5e14
    result = study(table, y, task="regression", seeds=1, fractions=[0.01, 1], trials=1, out=tmp_path)
    runs = result.runs.query("fraction == 1").set_index("model")
    assert set(MODELS) - set(runs.index) == {"logistic-regression"}
    assert runs["r2"].min() > 30
    assert result.runs["validation_r2"].notna().all()
    training, _, test = split(np.zeros(80), 0, 1)
    rows = Columns.fit(table.iloc[training]).encode(table)
    expected = Ridge().fit(rows[training], y[training]).score(rows[test], y[test])
    assert runs["r2"]["ridge"] == pytest.approx(100 * expected, rel=1e-5)
    assert "Test R² in percent" in (tmp_path / "study.txt").read_text("utf-8")


@pytest.mark.parametrize("seed", range(3))
def test_splits_are_disjoint_nested_and_keep_rare_classes(seed):
    classes = np.repeat(range(5), [200, 100, 3, 2, 1])
    small, large = (split(classes, seed, fraction) for fraction in (0.05, 1))
    assert sorted(np.concatenate(large)) == list(range(len(classes)))
    assert list(small.test) == list(large.test) != list(split(classes, seed + 1, 1).test)
    assert set(small.training) < set(large.training)
    assert set(small.validation) < set(large.validation)
    counts = [np.bincount(classes[rows]).tolist() for rows in small]
    assert counts == [[6, 3, 1, 1, 1], [2, 1, 1, 1], [40, 20, 1]]


def test_every_model_gets_distinct_settings_for_each_trial():
    for model in MODELS.values():
        assert len({str(settings) for settings in model.settings(4, seed=0)}) == 4


def test_the_p_values_match_scipy_and_are_one_sided():
    ours, theirs = np.array([80, 82, 79, 85, 83, 81.0]), np.array([79, 80, 76, 81, 78, 75.0])
    better, worse = paired_tests(ours - theirs, 10), paired_tests(theirs - ours, 10)
    assert better["p_t_bonferroni"] == pytest.approx(5 * stats.ttest_rel(ours, theirs).pvalue)
    assert (better["p_wilcoxon"], better["p_wilcoxon_bonferroni"]) == (1 / 64, 10 / 64)
    assert worse["p_t_bonferroni"] == worse["p_wilcoxon"] == 1
    assert [seeds_for_wilcoxon(count) for count in (1, 11, 55)] == [5, 8, 11]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("margins", "t", "wilcoxon", "note"),
    [
        ([1], None, None, "one seed"),
        ([0, 0.3 - 0.1 - 0.2, 0], 1, 1, "Where all tie"),
        ([2, 2, 2], None, 1 / 8, "no t test"),
        ([0, 1, 1], pytest.approx(0.0918, abs=1e-4), 1 / 4, "that takes 5 seeds"),
    ],
)
def test_ties_and_few_seeds_are_handled_and_noted(margins, t, wilcoxon, note):
    rows = [
        {"model": model, "seed": seed, "accuracy": accuracy}
        for seed, margin in enumerate(margins)
        for model, accuracy in (("chainzrule", margin), ("svm", 0))
    ]
    runs = pd.DataFrame(rows).assign(fraction=1.0, rows=9, test_rows=3, tail_ratio=np.nan, seconds=1.0)
    result = Study(runs, 1)
    row = result.to_dict()["summary"][1]
    assert (row["p_t"], row["p_wilcoxon"]) == (t, wilcoxon)
    assert note in " ".join(str(result).split())


def test_output_files_and_progress_callback(data, tmp_path):
    calls, out = [], tmp_path / "new"
    options = {
        "models": ["svm", "chainzrule"],
        "seeds": [3, 5],
        "fractions": [1, 0.5],
        "trials": 1,
        "out": out,
    }
    result = study(*data, **options, progress=lambda *call: calls.append(call))
    assert calls == [(done, 8) for done in range(9)]
    assert {path.name for path in out.iterdir()} == set(FILES)
    assert json.loads((out / "study.json").read_text()) == result.to_dict()
    means = pd.read_csv(out / "runs.csv").groupby(["fraction", "model"])["accuracy"].mean()
    summary = pd.read_csv(out / "summary.csv").set_index(["fraction", "model"])
    assert summary["margin"][0.5, "svm"] == pytest.approx(means[0.5, "chainzrule"] - means[0.5, "svm"])
    with pytest.raises(FileExistsError, match="already holds"):
        study(*data, **options, progress=pytest.fail)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": ["forest"]}, "a model must be one of"),
        ({"seeds": 0}, "seeds must be at least 1"),
        ({"seeds": [1, 1]}, "different seeds"),
        ({"fractions": [10]}, "at most 1"),
        ({"trials": 0}, "trials"),
        ({"y": np.linspace(0, 1, 80)}, "continuous"),
        ({"y": [0] * 78 + [1, 1]}, "two classes of 3 rows"),
        ({"X": np.append(np.ones(79), np.inf)[:, None]}, "infinity"),
    ],
)
def test_invalid_arguments_raise_before_any_training(data, options, message):
    with pytest.raises(ValueError, match=message):
        study(**{"X": data[0], "y": data[1]} | options, progress=pytest.fail)
