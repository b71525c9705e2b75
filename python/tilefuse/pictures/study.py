"""Plots of a study.

`runs` is `Study.runs` with the `metric` in the column "score". `titles` names the models, ours first.
"""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator
from scipy import stats

_OURS, _OTHER, _WORSE, _INK, _NOTE = "#2a6fbb", "#8b9199", "#d1603d", "#30343a", "#6b7078"


def accuracy_figure(runs: pd.DataFrame, titles: dict[str, str], metric: str) -> Figure:
    """The score against training fraction, in one panel per baseline so that the lines stay readable."""
    subject, *baselines = titles
    panels = baselines or [subject]
    columns = min(len(panels), 4)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(max(2.8 * columns, 5.6), 0.9 + 2.3 * rows), layout="constrained")
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    fractions = sorted(runs["fraction"].unique())
    for axes, name in zip(grid, panels, strict=False):
        for model, color in {name: _WORSE, subject: _OURS}.items():
            scores = runs[runs["model"] == model].groupby("fraction")["score"]
            mean, error = scores.mean(), scores.sem().fillna(0)
            axes.fill_between(fractions, mean - error, mean + error, color=color, alpha=0.15, linewidth=0)
            axes.plot(fractions, mean, "o-", color=color, markersize=3.5)
        axes.set_xscale("log")
        axes.set_xticks(fractions, [f"{100 * x:g}%" for x in fractions])
        axes.yaxis.set_major_formatter("{x:g}%")
        axes.set_title(titles[name], loc="left", fontsize=10, color=_WORSE if baselines else _OURS)
        _style_axes(axes, "y")
    for axes in grid[len(panels) :]:
        axes.remove()
    figure.suptitle(f"Test {metric}, with {titles[subject]} in blue", x=0.01, ha="left", fontsize=12)
    _caption(figure, runs, "Fraction of the training data. Bands are one standard error")
    return figure


def margins_figure(runs: pd.DataFrame, titles: dict[str, str], metric: str) -> Figure:
    """The first model's score minus each baseline's, paired by seed, with 95% intervals."""
    subject, *baselines = titles
    fractions = runs.groupby("fraction")
    figure = Figure(
        figsize=(max(2 + 1.9 * len(fractions), 6.5), 1.6 + 0.3 * len(baselines)), layout="constrained"
    )
    grid = figure.subplots(1, len(fractions), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (fraction, group) in zip(grid, fractions, strict=True):
        scores = group.pivot(index="seed", columns="model", values="score")
        margins = scores[baselines].rsub(scores[subject], axis=0)
        half_widths = (margins.sem() * stats.t.ppf(0.975, max(len(margins) - 1, 1))).fillna(0)
        for row, (mean, error) in enumerate(zip(margins.mean(), half_widths, strict=True)):
            color = _OTHER if abs(mean) <= error or len(margins) == 1 else _OURS if mean > 0 else _WORSE
            axes.errorbar(mean, row, xerr=error, fmt="o", color=color, markersize=4)
        axes.axvline(0, color=_INK, linewidth=0.8)
        axes.set_title(f"{100 * fraction:g}%: {group['rows'].iloc[0]:,} rows", loc="left", fontsize=10)
        _name_rows(axes, [titles[name] for name in baselines])
    figure.suptitle(f"{titles[subject]}'s margin, in points of {metric}", x=0.01, ha="left", fontsize=12)
    _caption(figure, runs, "Bars are 95% intervals, paired and not corrected,")
    return figure


def cost_figure(runs: pd.DataFrame, titles: dict[str, str], metric: str) -> Figure:
    """Each model's tail ratio and fit time, at the largest training fraction."""
    runs = runs[runs["fraction"] == runs["fraction"].max()]
    figure = Figure(figsize=(9, 1.4 + 0.3 * len(titles)), layout="constrained")
    tails, times = figure.subplots(1, 2, sharey=True)
    for axes, measure, title in ((tails, "tail_ratio", "Tail ratio τ"), (times, "seconds", "Seconds a fit")):
        for row, name in enumerate(titles):
            values = runs.loc[runs["model"] == name, measure].dropna()
            style: dict[str, Any] = {"color": _OTHER if row else _OURS, "linewidths": 0}
            axes.scatter(values, np.full(len(values), row), 14, alpha=0.4, **style)
            axes.scatter(values.mean(), row, 55, **style)
            if values.empty:
                place = axes.get_yaxis_transform()
                axes.text(0.03, row, "not measured", transform=place, va="center", fontsize=8, color=_NOTE)
        axes.set_title(title, loc="left", fontsize=11)
        _name_rows(axes, list(titles.values()))
    times.set_xscale("log")
    times.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    times.xaxis.set_minor_locator(NullLocator())
    times.xaxis.set_major_formatter("{x:g}")
    _caption(figure, runs, f"Trained on {runs['rows'].iloc[0]:,} rows. Large dots are means")
    return figure


def _name_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.spines["left"].set_visible(False)
    axes.tick_params(axis="y", length=0)
    _style_axes(axes, "x")


def _style_axes(axes: Axes, grid: Any) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.tick_params(labelsize=8.5)
    axes.grid(axis=grid, color="#e8eaed")
    axes.set_axisbelow(True)


def _caption(figure: Figure, runs: pd.DataFrame, text: str) -> None:
    figure.supxlabel(f"{text} over {runs['seed'].nunique()} seeds.", fontsize=8.5, color=_NOTE)
