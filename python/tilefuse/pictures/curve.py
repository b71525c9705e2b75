"""Plots of scores against the label fraction or the block, for a trained and an untrained encoder."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from tilefuse.utils.printing import MEASURES

_TRAINED, _UNTRAINED = "#2a6fbb", "#8b9199"
_TOP_K = {"top1": 1, "top5": 5}


def curve_figure(result: dict[str, Any]) -> Figure:
    """Plots scores against the label fraction. `result` is what `evaluate` returns."""
    points = result["curve"]
    fractions = [point["fraction"] for point in points]
    measures = [key for key in MEASURES if result.get(key) is not None]
    figure = Figure(figsize=(0.5 + 4.8 * len(measures), 4.2), layout="constrained")
    for axes, key in zip(figure.subplots(1, len(measures), squeeze=False)[0], measures, strict=True):
        _draw(axes, fractions, points, key, result)
        axes.set_xscale("log")
        axes.set_xticks(fractions, [f"{100 * x['fraction']:g}%\n{x['sizes']['labelled']:,}" for x in points])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_xlabel("labelled images")
        axes.set_title(f"{_title(key)}, {result['protocol']}", loc="left", fontsize=11)
    return _finish(figure, result)


def layers_figure(result: dict[str, Any]) -> Figure:
    """Plots `evaluate`'s linear probe of each block, at the largest label fraction."""
    layers = result["layers"]
    numbers = [layer["block"] for layer in layers]
    figure = Figure(figsize=(max(5.3, 1 + 0.7 * len(layers)), 4.2), layout="constrained")
    axes = figure.subplots()
    _draw(axes, numbers, layers, "top1", result)
    axes.set_xticks(numbers, [f"{x['block']}\n{x['name']}" for x in layers], fontsize=9, parse_math=False)
    axes.set_xlabel("block")
    title = f"{_title('top1')} of a linear probe, {result['sizes']['labelled']:,} labels"
    axes.set_title(title, loc="left", fontsize=11)
    return _finish(figure, result)


def _title(key: str) -> str:
    return f"{MEASURES[key].capitalize()} accuracy" if key in _TOP_K else MEASURES[key]


def _draw(
    axes: Axes, xs: Sequence[float], points: list[dict[str, Any]], key: str, result: dict[str, Any]
) -> None:
    names = {_TRAINED: "trained", _UNTRAINED: "untrained"}
    if freeze := result.get("freeze"):
        frozen = "block 1" if freeze == 1 else f"blocks 1 to {freeze}"
        names = {_TRAINED: f"trained, {frozen} frozen", _UNTRAINED: "from scratch"}
    baseline = "start" if "start" in result else "untrained"
    if baseline == "start":
        names[_UNTRAINED] = "starting weights"
    lines = {_TRAINED: points, _UNTRAINED: [point[baseline] for point in points]}
    ys = {color: [x[key] for x in scores] for color, scores in lines.items() if scores[0] is not None}
    for color, values in ys.items():
        axes.plot(xs, values, "o-", color=color, label=names[color])
    for x, *pair in zip(xs, *ys.values(), strict=True):
        # Label the higher point above and the lower one below, so that the labels do not overlap.
        ranked = sorted(zip(pair, ys, strict=True), reverse=True)
        for (y, color), offset in zip(ranked, (7, -14), strict=False):
            style: dict[str, Any] = {"ha": "center", "fontsize": 8.5, "color": color}
            axes.annotate(f"{y:.1f}", (x, y), (0, offset), textcoords="offset points", **style)
    if key in _TOP_K:
        axes.axhline(100 * _TOP_K[key] / result["classes"], color="#b4b9c0", linestyle=":", label="chance")
    axes.yaxis.set_major_formatter("{x:g}%")
    axes.margins(0.08, 0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e8eaed")


def _finish(figure: Figure, result: dict[str, Any]) -> Figure:
    legend = figure.axes[-1].get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper right", ncols=3, frameon=False)
    caption = (
        f"Scored on {result['sizes']['scored']:,} {result['scored_on']} images of {result['classes']} classes"
    )
    figure.supxlabel(caption, fontsize=8.5, color="#6b7078")
    return figure
