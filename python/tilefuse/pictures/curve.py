"""Accuracy over the share of the labels, trained beside untrained."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

_COLORS = {"trained": "#2a6fbb", "untrained": "#8b9199"}


def curve_figure(result: dict[str, Any]) -> Figure:
    """`result` is `evaluate`'s."""
    points = result["curve"]
    fractions = [point["fraction"] for point in points]
    lines = {"trained": points, "untrained": [point["untrained"] for point in points]}
    lines = {name: scores for name, scores in lines.items() if scores[0] is not None}
    measures = [1] if result["top5"] is None else [1, 5]
    figure = Figure(figsize=(0.5 + 4.8 * len(measures), 4.2), layout="constrained")
    for axes, top in zip(figure.subplots(1, len(measures), squeeze=False)[0], measures, strict=True):
        heights = {name: [score[f"top{top}"] for score in scores] for name, scores in lines.items()}
        for name, own in heights.items():
            axes.plot(fractions, own, "o-", color=_COLORS[name], label=name)
        for fraction, *pair in zip(fractions, *heights.values(), strict=True):
            # The higher point's figure goes above it, and the lower one's below.
            ranked = sorted(zip(pair, heights, strict=True), reverse=True)
            for (height, name), offset in zip(ranked, (7, -14), strict=False):
                style = {"ha": "center", "fontsize": 8.5, "color": _COLORS[name]}
                axes.annotate(
                    f"{height:.1f}", (fraction, height), (0, offset), textcoords="offset points", **style
                )
        axes.axhline(100 * top / result["classes"], color="#b4b9c0", linestyle=":", label="chance")
        axes.set_xscale("log")
        axes.set_xticks(fractions, [f"{100 * x['fraction']:g}%\n{x['sizes']['labelled']:,}" for x in points])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter("{x:g}%")
        axes.margins(0.08, 0.12)
        axes.set_xlabel("labelled images")
        axes.set_title(f"Top-{top} accuracy, {result['protocol']}", loc="left", fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#e8eaed")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=3, frameon=False)
    caption = (
        f"Scored on {result['sizes']['scored']:,} {result['scored_on']} images of {result['classes']} classes"
    )
    figure.supxlabel(caption, fontsize=8.5, color="#6b7078")
    return figure
