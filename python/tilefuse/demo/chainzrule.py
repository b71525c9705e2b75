"""ChainzRule on two tabular data sets: accuracy, and the effect of DREG on the Jacobian norm."""

import copy
from functools import partial

import numpy as np
import torch
from matplotlib.axes import Axes
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from torch import Tensor

from tilefuse.demo import data
from tilefuse.demo.experiment import Comparison, Context, Outcome
from tilefuse.demo.picture import BASELINE, OURS
from tilefuse.evaluation import accuracy
from tilefuse.methods import DREG
from tilefuse.nn import ChainzRule
from tilefuse.training import Recipe, shuffled_batches

RECIPE = Recipe(steps=400, learning_rate=1e-2, max_gradient_norm=1.0)
BATCH_SIZE = 64
WIDTHS = (64, 64)
DREG_STRENGTH = 3e-3
TABLES = {"digits": data.digits, "tumours": data.tumours}


def run(context: Context) -> Outcome:
    comparisons = []
    norms: dict[str, dict[str, Tensor]] = {table: {} for table in TABLES}
    for table, load in TABLES.items():
        training, test = _standardise(load("training"), load(context.split))
        initial = ChainzRule(training.inputs.shape[1], WIDTHS, len(training.labels.unique()))
        predictions = {}
        for name, strength in (("with DREG", DREG_STRENGTH), ("without DREG", 0.0)):
            method = DREG(copy.deepcopy(initial), strength=strength)
            batches = partial(shuffled_batches, training, BATCH_SIZE)
            context.fit(f"ChainzRule {name}, {table}", method, batches, RECIPE)
            with torch.no_grad():
                logits, squared_norms = method.network.with_norms(test.inputs)
            predictions[name] = logits.argmax(1)
            norms[table][name] = squared_norms[:, -1].sqrt()
        predictions["logistic regression"] = _logistic_regression(training, test.inputs)
        accuracies = {name: accuracy(prediction, test.labels) for name, prediction in predictions.items()}
        comparisons.append(Comparison(f"Accuracy, {table}", accuracies, "{:.1f}%", higher_is_better=True))

    means = {name: values.mean().item() for name, values in norms["digits"].items()}
    comparisons.append(Comparison("Jacobian norm, digits", means, "{:.2f}", higher_is_better=False))
    draw = partial(_draw_norms, norms["digits"])
    return Outcome("ChainzRule", comparisons, "Sensitivity to the input, on digits", draw)


def _standardise(training: data.Labelled, test: data.Labelled) -> list[data.Labelled]:
    """Z-scores by the training statistics, clipped to ±3: a rarely nonzero pixel would blow up a cubic."""
    deviation, mean = torch.std_mean(training.inputs, dim=0)
    return [
        data.Labelled(((inputs - mean) / deviation.clamp(min=1e-6)).clamp(-3, 3).flatten(1), labels)
        for inputs, labels in (training, test)
    ]


def _logistic_regression(training: data.Labelled, rows: Tensor) -> Tensor:
    search = GridSearchCV(LogisticRegression(max_iter=1000), {"C": [0.1, 0.3, 1, 3, 10]}, cv=3)
    return torch.from_numpy(
        search.fit(training.inputs.numpy(), training.labels.numpy()).predict(rows.numpy())
    )


def _draw_norms(norms: dict[str, Tensor], axes: Axes) -> None:
    all_norms = torch.cat(list(norms.values()))
    edges = np.geomspace(0.9 * all_norms.min().item(), 1.1 * all_norms.max().item(), 48).tolist()
    for (name, values), color in zip(norms.items(), (OURS, BASELINE), strict=True):
        axes.hist(values.numpy(), edges, color=color, alpha=0.9, label=name)
    axes.set(xscale="log", xlabel="norm of the last hidden layer's Jacobian", yticks=[])
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.margins(y=0.2)  # room for the legend
    axes.spines["left"].set_visible(False)
    axes.legend(frameon=False, ncols=2, loc="upper center")
