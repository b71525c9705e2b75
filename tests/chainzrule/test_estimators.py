import json
import pickle
import random

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

import tilefuse.chainzrule
from tests.support.calls import Launches
from tilefuse.chainzrule import ChainzRuleClassifier, ChainzRuleOrdinalClassifier, ChainzRuleRegressor
from tilefuse.chainzrule.base import PAPER
from tilefuse.chainzrule.splits import validation_masks
from tilefuse.chainzrule.state import from_state, to_state

ESTIMATORS = [ChainzRuleClassifier, ChainzRuleOrdinalClassifier, ChainzRuleRegressor]
QUICK = {"hidden_layer_sizes": (8, 8), "max_epochs": 4, "learning_rate": 0.03, "random_state": 0}
LARGEST = np.finfo(float).max


def linear(rows=120, columns=4, seed=0):
    X = np.random.default_rng(seed).normal(size=(rows, columns))
    return X, np.digitize(X[:, 0] + X[:, 1], [-0.6, 0.6])


def scores(model, X):
    return model.predict_proba(X) if hasattr(model, "classes_") else model.predict(X)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_scikit_learns_checks(estimator_class):
    model = estimator_class(
        (16, 16), max_epochs=6, learning_rate=0.05, batch_size=40
    )  # the defaults take too long
    reason = "repeated rows fill other batches than weighted ones"
    unequal = {f"check_sample_weight_equivalence_on_{x}_data": reason for x in ("dense", "sparse")}
    check_estimator(model, expected_failed_checks=unequal)
    check_dataframe_column_names_consistency(estimator_class.__name__, model)


def test_the_defaults_learn_xor():
    X = np.random.default_rng(0).normal(size=(500, 2))
    y = np.where(X.prod(1) > 0, "same", "different")
    assert (
        ChainzRuleClassifier(max_epochs=15, random_state=0).fit(X[:300], y[:300]).score(X[300:], y[300:])
        > 0.9
    )


def test_wide_embeddings():
    generator = np.random.default_rng(0)
    y = generator.integers(3, size=500)
    X = (generator.normal(size=(500, 768)) + 0.2 * generator.normal(size=(3, 768))[y]) / 28
    assert (
        ChainzRuleClassifier(max_epochs=4, random_state=0).fit(X[:200], y[:200]).score(X[200:], y[200:]) > 0.9
    )


def test_a_grid_search_over_a_pipeline_with_sparse_output():
    X = np.random.default_rng(0).integers(3, size=(90, 2))
    pipeline = make_pipeline(OneHotEncoder(), ChainzRuleClassifier(**QUICK))
    search = GridSearchCV(pipeline, {"chainzruleclassifier__learning_rate": [1e-9, 0.03]}, cv=2)
    assert search.fit(X, X[:, 0]).best_params_ == {"chainzruleclassifier__learning_rate": 0.03}
    assert search.best_score_ > 0.95


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_a_seed_fixes_the_model_and_leaves_the_global_generators_alone(estimator_class):
    def states():
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))

    X, y = linear()
    before, first = states(), scores(estimator_class(**QUICK).fit(X, y), X)
    assert states() == before
    torch.rand(1)
    with torch.inference_mode(), torch.autocast("cpu"):
        again = estimator_class(**QUICK).fit(X, y)
    assert_array_equal(scores(again, X), first)
    assert not np.allclose(scores(estimator_class(**QUICK | {"random_state": 1}).fit(X, y), X), first)


def test_training_the_papers_model_runs_the_fused_stream_and_prediction_does_not(unforced):
    X, y = linear(40)
    with Launches() as training:
        model = ChainzRuleClassifier(**QUICK | PAPER | {"max_epochs": 1}).fit(X, y)
    with Launches() as prediction:
        model.predict(X)
    assert "tilefuse::dual_stream" in [operator.name() for operator, _ in training.seen]
    assert not prediction.seen


def test_dreg_reduces_the_jacobian_norm():
    X, y = linear()
    models = [ChainzRuleClassifier(**QUICK, dreg=dreg).fit(X, y) for dreg in (0, 1)]
    unpenalised, penalised = (x.network_(x._encode(X).double(), return_penalty=True)[1] for x in models)
    assert penalised < unpenalised / 5


def test_early_stopping_keeps_the_best_epoch():
    (X, y), (X_val, y_val) = linear(40), linear(40, seed=1)
    y_val[::3] = 1
    model = ChainzRuleClassifier(**QUICK | {"max_epochs": 100}, patience=3).fit(
        X, y, X_val=X_val, y_val=y_val
    )
    assert model.n_iter_ == model.best_epoch_ + 3 == len(model.loss_curve_)
    assert log_loss(y_val, model.predict_proba(X_val)) == pytest.approx(
        min(model.validation_curve_), rel=1e-4
    )


def test_the_validation_split_is_stratified_and_skips_singleton_classes():
    classes = torch.tensor([0] * 80 + [1] * 40 + list(range(2, 12)))
    masks = validation_masks(classes, 0.25, 4, torch.Generator())
    assert classes[masks[:, 0]].bincount().tolist() == [20, 10]
    assert masks.sum(1).bincount().tolist() == [12, 118]  # but for a class's first row, one member has each


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_two_rows_are_enough(estimator_class):
    model = estimator_class(**QUICK | {"max_epochs": 40}).fit([[0], [1]], [0, 1])
    assert_array_equal(model.predict([[0], [1]]).round(), [0, 1])
    assert model.validation_curve_ == []


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_any_finite_row_has_a_finite_prediction_at_depth_16(estimator_class):
    X, y = linear(60)
    model = estimator_class((8,) * 16, max_epochs=2, random_state=0).fit(X, y)
    rows = np.random.default_rng(0).choice([-LARGEST, -1e30, -100, 0, 5e-324, 100, LARGEST], (200, 4))
    assert np.isfinite(scores(model, rows)).all()
    assert np.isfinite(model.tail_ratio(rows))
    with torch.no_grad():  # cubics that would overflow within a few layers, but for their bounds
        for layer in model.network_.layers:
            layer.coefficients[:, 3] = 100
    assert np.isfinite(scores(model, rows)).all()


def test_the_bounds_do_not_clamp_the_training_rows():
    X, y = linear()
    model = ChainzRuleClassifier(**QUICK).fit(X, y)
    rows = model._encode(X).double()
    torch.testing.assert_close(model.network_(rows), model.network_.with_norms(rows)[0])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [1e-300, 1e300, LARGEST / 2])
def test_the_scale_of_the_targets_changes_nothing(scale):
    X, y = linear()
    plain, scaled = (ChainzRuleRegressor(**QUICK).fit(X, (y - 1) * x).predict(X) for x in (1, scale))
    assert_allclose(scaled / scale, plain.clip(-LARGEST / max(scale, 1), LARGEST / max(scale, 1)), atol=1e-4)


def test_several_targets_and_a_constant_one():
    X, _ = linear()
    y = np.stack([1e6 * X[:, 0], np.full(len(X), 0.1)], axis=1)
    predicted = ChainzRuleRegressor(**QUICK).fit(X, y).predict(X)
    assert np.corrcoef(predicted[:, 0], y[:, 0])[0, 1] > 0.95
    assert_array_equal(predicted[:, 1], y[:, 1])


@pytest.mark.parametrize("parameters", [{}, PAPER], ids=["ensemble", "paper"])
def test_weights_move_the_prediction_to_the_weighted_mean(parameters):
    X, y, options = np.zeros((400, 1)), np.arange(400) % 2, QUICK | parameters | {"max_epochs": 12}
    options |= {"early_stopping": False}
    assert_allclose(ChainzRuleRegressor(**options).fit(X, y, 1 + 3 * y).predict(X), 0.8, atol=0.04)
    model = ChainzRuleClassifier(**options, class_weight={0: 6}).fit(X, y, 1 + y)
    assert_allclose(model.predict_proba(X)[:, 0], 0.75, atol=0.04)
    assert from_state(*to_state(model)).class_weight == {0: 6}
    rare = ChainzRuleClassifier(**options, class_weight="balanced").fit(X, np.arange(400) < 80)
    assert_allclose(rare.predict_proba(X), 0.5, atol=0.05)


def test_a_row_of_weight_zero_changes_nothing():
    X, y = linear()
    weights = np.arange(120) % 3
    spoiled = ChainzRuleRegressor(**QUICK).fit(X, np.where(weights, y, 1e9), weights)
    without = ChainzRuleRegressor(**QUICK).fit(X[weights > 0], y[weights > 0], weights[weights > 0])
    assert_array_equal(spoiled.predict(X), without.predict(X))


def test_bins_fit_a_staircase_that_cubics_cannot():
    X = np.random.default_rng(0).uniform(size=(800, 1))
    y = np.floor(4 * X[:, 0]) % 2
    fitted = [ChainzRuleRegressor(**QUICK, n_bins=x).fit(X[:400], y[:400]) for x in (1, "auto")]
    assert fitted[0].score(X[400:], y[400:]) < 0.5 < 0.7 < fitted[1].score(X[400:], y[400:])


def test_a_polars_frame_keeps_its_dates_and_categories():
    pl = pytest.importorskip("polars")
    days, codes = np.arange(200), np.arange(200) % 3
    frame = pl.DataFrame({"day": np.datetime64("2024-01-01", "us") + days * np.timedelta64(1, "D")})
    frame = frame.with_columns(code=pl.Series(codes.astype(str)).cast(pl.Categorical), x=pl.Series(days % 7))
    model = ChainzRuleRegressor(**QUICK).fit(frame, days)
    assert model._columns.columns[1].names == ["0", "1", "2"]
    coarser = frame.with_columns(pl.col("day").cast(pl.Datetime("ms")))
    assert_array_equal(model.predict(coarser), model.predict(frame))
    assert model.score(coarser, days) > 0.95


@pytest.mark.parametrize("rate", [10, 1e6])
def test_divergence_names_its_cause_and_leaves_no_model(rate):
    X, y = linear()
    model = ChainzRuleClassifier(**QUICK).fit(X, y)
    with pytest.raises(FloatingPointError, match=r"diverged.*learning_rate=.* too high for 2 hidden layers"):
        model.set_params(learning_rate=rate).fit(X, y)
    with pytest.raises(NotFittedError):
        model.predict(X)


LEVELS = ["low", "medium", "high"]


def test_an_order_comes_from_the_argument_or_the_categorical():
    X, y = linear()
    names = np.array(LEVELS)[y]
    expected = ChainzRuleOrdinalClassifier(**QUICK).fit(X, y).predict_proba(X)[:, [2, 0, 1]]
    ordered = pd.Series(pd.Categorical(names, ["none", *LEVELS], ordered=True))
    for order, labels in ((LEVELS, names), (None, ordered), (None, ordered.array)):
        model = ChainzRuleOrdinalClassifier(**QUICK, order=order).fit(X, labels)
        assert (list(model.order_), list(model.classes_)) == (LEVELS, sorted(LEVELS))
        assert_array_equal(model.predict_proba(X), expected)
        assert model.score(X, names) > 0.75
    with pytest.warns(UserWarning, match="alphabetical"):
        ChainzRuleOrdinalClassifier(**QUICK).fit(X, names)


@pytest.mark.parametrize("dtype", ["bool", "boolean", "Int64", "category", "string", "object"])
def test_labels_of_each_pandas_dtype_round_trip(dtype):
    X, _ = linear()
    y = pd.Series((X[:, 0] > 0).astype(int)).astype(dtype)
    predicted = ChainzRuleClassifier(**QUICK).fit(X, y).predict(X)
    assert np.mean([str(a) == str(b) for a, b in zip(predicted, y, strict=True)]) > 0.85


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({"hidden_layer_sizes": ()}, {}, "hidden_layer_sizes"),
        ({"dreg": np.nan}, {}, "dreg must be 0 or more"),
        ({"learning_rate": 0}, {}, "learning_rate must be above 0"),
        ({"validation_fraction": 1}, {}, "validation_fraction"),
        ({"batch_size": 0}, {}, "batch_size"),
        ({"n_estimators": 0}, {}, "n_estimators"),
        ({"n_bins": 0}, {}, "n_bins"),
        ({"class_weight": {0: -1}}, {}, "class_weight must be"),
        ({}, {"sample_weight": [1, -1, 1]}, "no negative weight"),
        ({}, {"sample_weight": [1, 1]}, r"must have shape \(3,\)"),
        ({"device": "cuda:99"}, {}, "device"),
        ({"order": [0, 1]}, {}, r"order lacks the classes \[2\]"),
        ({"order": [0, 1, 2, 1]}, {}, "each class once"),
        ({}, {"y": [0, 0, 0]}, "one class"),
        ({}, {"y": ["a", None, "b"]}, "1 of 3 rows"),
        ({}, {"X_val": [[0]]}, "together"),
        ({}, {"X_val": [[0]], "y_val": [7]}, "class 7 is not in the training data"),
        ({"early_stopping": False}, {"X_val": [[0]], "y_val": [0]}, "early_stopping is False"),
    ],
)
def test_invalid_arguments(parameters, arguments, message):
    with pytest.raises(ValueError, match=message):
        ChainzRuleOrdinalClassifier(**parameters).fit(**{"X": [[0], [1], [2]], "y": [0, 1, 2]} | arguments)


def test_the_tail_ratio_of_new_rows_shows_a_shift_in_some_of_them():
    X = np.random.default_rng(0).normal(size=(600, 2))
    model = ChainzRuleClassifier(**PAPER, max_epochs=15, random_state=0).fit(X[:200], X[:200, 0] > 0)
    shifted = X[200:] * np.where(np.arange(400) < 10, 100, 1)[:, None]
    assert model.tail_ratio(shifted) > 3 * model.tail_ratio(X[200:])


def test_the_tail_ratio_of_the_loss_does_not_depend_on_the_batch_size(monkeypatch):
    X, y = linear()
    model = ChainzRuleClassifier(**QUICK).fit(X, y)
    expected = tilefuse.chainzrule.tail_ratio(model.network_, model._encode(X).double(), torch.tensor(y))
    monkeypatch.setattr("tilefuse.chainzrule.networks.PREDICT_BATCH_SIZE", 50)
    assert model.tail_ratio(X, y) == pytest.approx(expected)


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_the_state_round_trips(estimator_class):
    X, y = linear()
    table = pd.DataFrame({"a": X[:, 0] * 1e200, "b": np.where(y, X[:, 1], np.nan), "c": np.array(LEVELS)[y]})
    labels = y if estimator_class is ChainzRuleRegressor else pd.Categorical(table["c"], LEVELS, ordered=True)
    model = estimator_class(**QUICK).fit(table, labels)
    description, tensors = to_state(model)
    loaded = from_state(json.loads(json.dumps(description, allow_nan=False)), tensors)
    assert_array_equal(scores(loaded, table), scores(model, table))
    assert_array_equal(loaded.predict(table), model.predict(table), strict=True)
    assert loaded.tail_ratio(table, labels) == model.tail_ratio(table, labels)
    assert_array_equal(loaded.explain(table), model.explain(table))
    assert vars(loaded).keys() == vars(model).keys()
    assert clone(loaded).get_params() == model.get_params()
    for damaged in ({"kind": "os.system"}, {"widths": [8, 9]}, {"columns": description["columns"][1:]}):
        with pytest.raises(ValueError, match="damaged"):
            from_state(description | damaged, tensors)
