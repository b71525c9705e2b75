"""A bar chart of the columns that move a table model's predictions most."""

from matplotlib.figure import Figure

from tilefuse.utils.printing import printable

_MAX_BARS, _MAX_NAME = 20, 40


def importances_figure(shares: dict[str, float], target: str) -> Figure:
    """`shares` maps the columns' names to their shares, the largest first."""
    names, values = zip(*list(shares.items())[:_MAX_BARS], strict=True)
    figure = Figure(figsize=(7, 1.2 + 0.3 * len(names)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(range(len(names)), values, color="#2a6fbb"), fmt="{:.0%}", padding=3)
    axes.set_yticks(range(len(names)), [printable(x)[:_MAX_NAME] for x in names], parse_math=False)
    axes.set_xticks([])
    axes.set_xlabel("Share of the mean absolute attribution")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.set_title(f"What predicts {printable(target)[:_MAX_NAME]}", loc="left", parse_math=False)
    return figure
