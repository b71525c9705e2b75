"""The results as one figure: a column for each method, above a chart of the ops' speed."""

from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.gridspec import SubplotSpec
from torch import Tensor

from tilefuse.demo.experiment import Comparison, Outcome, Timing
from tilefuse.demo.tables import times_title

OURS, BASELINE, INK, FAINT = "#2563c9", "#b4bcc8", "#1c2430", "#667080"

_STYLE: dict[Any, Any] = {
    "font.size": 11,
    "text.color": INK,
    "axes.edgecolor": BASELINE,
    "axes.labelcolor": FAINT,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": FAINT,
}
_CREDIT = "Photographs: danielbuechele and vultilion on Flickr, CC BY 2.0, as shipped with scikit-learn."


def figure(outcomes: list[Outcome], timings: list[Timing], split: str) -> Figure:
    with matplotlib.rc_context(_STYLE):
        page = Figure(figsize=(16, 10), dpi=110)
        page.text(0.03, 0.955, "tilefuse demo", size=24, weight="bold")
        page.text(0.03, 0.924, f"Four small models, scored on {split} data", color=FAINT, size=13)
        page.text(0.97, 0.012, _CREDIT, color=FAINT, size=8, ha="right")

        grid = page.add_gridspec(
            3,
            len(outcomes),
            height_ratios=(3.5, 1.5, 1.3),
            left=0.03,
            right=0.97,
            top=0.825,
            bottom=0.08,
            wspace=0.13,
            hspace=0.46,
        )
        for column, outcome in enumerate(outcomes):
            _heading(page, grid[0, column], outcome.title, outcome.caption)
            outcome.draw(page.add_subplot(grid[0, column]))
            _draw_comparison(outcome.comparisons[0], page.add_subplot(grid[1, column]))
        _heading(page, grid[2, :], "Speed", times_title())
        _draw_timings(timings, page.add_subplot(grid[2, :]))
    return page


def draw_image_grid(columns: dict[str, Tensor], axes: Axes) -> None:
    """Draws titled columns of images. Each column is (N, 1 or 3, H, W), in [0, 1]."""
    axes.set_axis_off()
    for column, (name, images) in enumerate(columns.items()):
        axes.text(column + 0.47, len(images) + 0.05, name, color=FAINT, ha="center", va="top")
        for row, image in enumerate(images):
            pixels = image.expand(3, -1, -1).movedim(0, -1).numpy()
            axes.imshow(pixels, extent=(column, column + 0.94, row + 0.94, row), interpolation="nearest")
    axes.set(xlim=(0, len(columns)), ylim=(max(map(len, columns.values())), 0), anchor="W")


def _heading(page: Figure, cell: SubplotSpec, title: str, caption: str) -> None:
    box = cell.get_position(page)
    page.text(box.x0, box.y1 + 0.04, title, size=16, weight="bold", color=OURS)
    page.text(box.x0, box.y1 + 0.016, caption, color=FAINT)


def _draw_comparison(comparison: Comparison, axes: Axes) -> None:
    """Draws the metric's name above a horizontal bar for each model."""
    better = "higher" if comparison.higher_is_better else "lower"
    axes.text(0, -1.6, comparison.measure, weight="bold", va="center")
    axes.text(0, -0.9, f"{better} is better", color=FAINT, size=9, va="center")
    longest = max(comparison.values.values()) or 1
    for line, (name, value) in enumerate(comparison.values.items()):
        length = 0.39 * value / longest
        axes.text(0, line, name, va="center")
        axes.barh(line, length, 0.7, 0.44, color=BASELINE if line else OURS)
        axes.text(0.455 + length, line, comparison.form.format(value), va="center")
    axes.set(xlim=(0, 1), ylim=(len(comparison.values) + 0.5, -1.3))
    axes.set_axis_off()


def _draw_timings(timings: list[Timing], axes: Axes) -> None:
    ratios = [timing.ratio for timing in timings]
    labels = [f"{x.op}\n{1e3 * x.peer_seconds:.1f} → {1e3 * x.seconds:.1f} ms" for x in timings]
    bars = axes.bar(labels, ratios, 0.4, color=OURS)
    axes.bar_label(bars, fmt="{:.1f}×", weight="bold", padding=3, bbox={"color": "white", "pad": 0})
    axes.axhline(1, color=FAINT, linestyle="--", linewidth=1, zorder=0)
    axes.text(1, 1, "PyTorch", transform=axes.get_yaxis_transform(), color=FAINT, ha="right", va="bottom")
    axes.set(yticks=[], xlim=(-0.5, len(timings) - 0.3), ylim=(0, 1.2 * max(1, *ratios)))
    axes.tick_params(length=0, labelsize=10, labelcolor=INK)
    axes.spines["left"].set_visible(False)
