import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import logit
from sklearn.feature_selection import RFE

from tilefuse.chainzrule import ChainzRuleClassifier, ChainzRuleOrdinalClassifier, ChainzRuleRegressor

QUICK = {"hidden_layer_sizes": (8, 8), "max_epochs": 4, "learning_rate": 0.03, "random_state": 0}
X = np.random.default_rng(0).normal(size=(150, 4))
SIGNAL = X[:, 0] + 2 * X[:, 2]
CLASSES = np.digitize(SIGNAL, [-1, 1])


def centred(values):
    return values - values.mean(1, keepdims=True)


@pytest.mark.parametrize(
    ("kind", "y", "output"),
    [
        (ChainzRuleRegressor, 500 * SIGNAL + 7, lambda model, X: model.predict(X)),
        (ChainzRuleRegressor, X[:, :2] * [1, 100], lambda model, X: model.predict(X)),
        (ChainzRuleClassifier, SIGNAL > 0, lambda model, X: np.diff(model.predict_log_proba(X))[:, 0]),
        (ChainzRuleClassifier, CLASSES, lambda model, X: centred(model.predict_log_proba(X))),
        (ChainzRuleOrdinalClassifier, CLASSES, lambda model, X: -logit(model.predict_proba(X)[:, 0])),
    ],
    ids=["values", "two targets", "two classes", "three classes", "ordered"],
)
def test_a_rows_attributions_sum_to_its_distance_from_the_baseline(kind, y, output):
    model, rows = kind(**QUICK).fit(X, y), np.vstack([X[:20], 1e6 * X[:20]])  # the far rows are clamped
    found = model.explain(rows, baseline=X[:1])
    assert found.shape[:2] == rows.shape
    assert_allclose(found.sum(1), output(model, rows) - output(model, X[:1]), rtol=1e-6, atol=1e-6)
    if kind is not ChainzRuleOrdinalClassifier:
        assert_allclose(model.explain(rows).sum(1) + model.base_value_, output(model, rows), atol=1e-8)


def test_they_are_the_integral_of_the_gradient():
    model = ChainzRuleRegressor(**QUICK, n_bins=1).fit(X, SIGNAL * X[:, 1])
    start, end = model._encode(X[:2]).double()
    path = start.lerp(end, (torch.arange(5000.0).double()[:, None] + 0.5) / 5000).requires_grad_()
    (gradients,) = torch.autograd.grad(model.network_(path).sum(), path)
    expected = gradients.mean(0) * (end - start) * (SIGNAL * X[:, 1]).std()
    with torch.inference_mode():
        assert_allclose(model.explain(X[1:2], baseline=X[:1])[0], expected, rtol=1e-5)


def test_known_effects_are_found_in_the_users_columns():
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.uniform(-1, 1, (1200, 3)), columns=["line", "bowl", "noise"])
    table["city"] = generator.choice(["Oslo", "Rome", "Lima"], 1200)
    table.loc[::10, "noise"] = np.nan
    effects = np.stack(
        [
            30 * table.line,
            40 * table.bowl**2,
            np.zeros(1200),
            table.city.map({"Oslo": 9, "Rome": 0, "Lima": -9}),
        ],
        1,
    )
    model = ChainzRuleRegressor(**QUICK | {"max_epochs": 12}).fit(table, effects.sum(1))
    expected = effects - effects.mean(0)
    assert np.abs(model.explain(table) - expected).mean(0).max() < 1
    shares = np.abs(expected).mean(0)
    assert_allclose(model.feature_importances_, shares / shares.sum(), atol=0.03)


@pytest.mark.parametrize(("kind", "y"), [(ChainzRuleRegressor, SIGNAL), (ChainzRuleClassifier, CLASSES)])
def test_recursive_elimination_keeps_the_columns_that_matter(kind, y):
    assert RFE(kind(**QUICK), n_features_to_select=2).fit(X, y).support_.tolist() == [
        True,
        False,
        True,
        False,
    ]


def test_a_baseline_is_one_row():
    with pytest.raises(ValueError, match="baseline must be one row; got 2"):
        ChainzRuleRegressor(**QUICK).fit(X, SIGNAL).explain(X, baseline=X[:2])
