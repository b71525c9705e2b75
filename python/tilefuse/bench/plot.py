"""Plots a report: speed on the left, memory on the right. It needs matplotlib."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from tilefuse.bench.reports import Report, caption, results_of
from tilefuse.bench.results import OURS, Result
from tilefuse.bench.tables import format_bytes, format_ratio
from tilefuse.opinfo.core import MIB

_OURS, _PEER, _SLOWER, _TEXT = "#2a6fbb", "#b4b9c0", "#d1603d", "#30343a"
_MIN_MIB = 0.05  # where the logarithmic bars start


def save_plot(report: Report, path: Path, note: str = "") -> None:
    """`note` goes above the caption."""
    results = results_of(report)
    figure = Figure(figsize=(11, 1.5 + 0.42 * len(results)), layout="constrained")
    speed, memory = figure.subplots(1, 2, sharey=True)
    _draw_speed(speed, results)
    _draw_memory(memory, results)
    speed.set_yticks(range(len(results)), [f"{x.op}\n{x.case}" for x in results], fontsize=8.5)
    speed.set_ylim(len(results) - 0.4, -0.6)
    for axes in (speed, memory):
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
        axes.tick_params(axis="x", labelsize=8.5)
        axes.xaxis.set_minor_locator(NullLocator())
        axes.grid(axis="x", color="#e8eaed")
        axes.set_axisbelow(True)
    figure.legend(loc="outside upper right", ncols=4, frameon=False, fontsize=8.5)
    figure.supxlabel(f"{note}\n{caption(report)}".strip(), fontsize=8, color="#6b7078")
    figure.savefig(path, dpi=150)


def _draw_speed(axes: Axes, results: list[Result]) -> None:
    extents = [1.0]
    for row, result in enumerate(results):
        if result.ratio is None or result.fastest_peer is None:
            _label(axes, 1, row, "failed" if result.ours.absence else "no peer")
            continue
        axes.barh(row, result.ratio - 1, 0.5, left=1, color=_OURS if result.ratio >= 1 else _SLOWER)
        goal = result.target and result.target.ratio
        if goal:
            label = None if axes.collections else "target"
            axes.scatter(goal, row, s=260, marker="|", color=_TEXT, zorder=3, label=label)
        end = max(result.ratio, goal or 1, 1)
        _label(axes, end, row, f"{format_ratio(result.ratio)} {result.fastest_peer.name}")
        extents += [result.ratio, end]
    axes.axvline(1, color=_TEXT, linewidth=0.8)
    axes.set_xscale("log")
    low, high = 0.9 * min(extents), max(*extents, 2)
    axes.set_xlim(low, high * (high / low) ** 0.45)  # room for the labels
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_title("Speed, as a ratio to the fastest peer", loc="left", fontsize=11)


def _draw_memory(axes: Axes, results: list[Result]) -> None:
    leanest = [result.leanest_peer_bytes for result in results]
    ours = [result.ours.peak_bytes for result in results]
    highest = 1.0
    for name, color, offset, peaks in ((OURS, _OURS, -0.18, ours), ("leanest peer", _PEER, 0.18, leanest)):
        ends = [max((peak or 0) / MIB, _MIN_MIB) for peak in peaks]
        axes.barh([row + offset for row in range(len(peaks))], ends, 0.34, color=color, label=name)
        for row, (peak, end) in enumerate(zip(peaks, ends, strict=True)):
            if peak is not None or name == OURS:
                _label(axes, end, row + offset, format_bytes(peak))
        highest = max(highest, *ends)
    axes.set_xscale("log")
    axes.set_xlim(_MIN_MIB, 5 * highest)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_title("Peak memory beyond the inputs, MiB", loc="left", fontsize=11)


def _label(axes: Axes, x: float, y: float, text: str) -> None:
    axes.annotate(text, (x, y), (5, 0), textcoords="offset points", va="center", fontsize=8, color=_TEXT)
