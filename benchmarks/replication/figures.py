"""Summary statistics over seeds, and their Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from scipy import stats


def accuracy_percent(predicted: np.ndarray, labels: np.ndarray) -> float:
    return 100 * float(np.mean(predicted == labels))


def summary(values: Iterable[float]) -> dict:
    """The mean, the sample's standard deviation (None for one value), and the values."""
    values = np.fromiter(values, float)
    deviation = round(values.std(ddof=1), 4) if len(values) > 1 else None
    return {"mean": round(values.mean(), 4), "sd": deviation, "values": values.round(4).tolist()}


def summaries(runs: Sequence[Mapping[str, float]]) -> dict[str, dict]:
    """Each score's `summary` over the runs."""
    return {score: summary(run[score] for run in runs) for score in runs[0]}


def with_interval(values: Iterable[float]) -> dict:
    """A `summary` with the half-width of its mean's 95% t interval."""
    result = summary(values)
    count, half = len(result["values"]), None
    if count > 1:
        half = round(stats.t.ppf(0.975, count - 1) * result["sd"] / count**0.5, 4)
    return result | {"half_interval": half}


def paired_difference(ours: dict, theirs: dict) -> dict:
    """The per-seed difference of two summaries. A deterministic model's one value is broadcast."""
    return with_interval(np.subtract(ours["values"], theirs["values"]))


def cell(result: dict, digits: int = 2) -> str:
    spread = "" if result["sd"] is None else f" ± {result['sd']:.{digits}f}"
    return f"{result['mean']:.{digits}f}{spread}"


def interval_cell(result: dict | None, digits: int = 2) -> str:
    if result is None:
        return ""
    mean, half = result["mean"], result["half_interval"]
    interval = "" if half is None else f" ({mean - half:+.{digits}f} to {mean + half:+.{digits}f})"
    return f"{mean:+.{digits}f}{interval}".replace("-", "−")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join("| " + " | ".join(cells) + " |" for cells in (header, rule, *rows))
