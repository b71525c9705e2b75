"""Formats table summaries and scores for the terminal."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import typer

from tilefuse.cli.terminal import console, print_table, status_line
from tilefuse.utils.printing import printable

if TYPE_CHECKING:
    from tilefuse.chainzrule.tables.encoder import TextEncoder

METRICS = {
    "accuracy": ("accuracy", "{:.1f}%"),
    "balanced_accuracy": ("balanced accuracy", "{:.1f}%"),
    "auc": ("AUC", "{:.3f}"),
    "log_loss": ("log loss", "{:.3f}"),
    "r2": ("R²", "{:.3f}"),
    "rmse": ("RMS error", "{:,.5g}"),
    "mae": ("mean error", "{:,.5g}"),
}
_LEADING_COLUMNS, _BAR_WIDTH = 10, 30
_MAX_CONFUSION_CLASSES = 12
_MAX_LISTED_COLUMNS = 40  # with more, numeric columns are only counted


def print_lines(lines: Iterable[str], *, stderr: bool = False) -> None:
    for line in lines:
        console(stderr=stderr).print(printable(line), soft_wrap=True)


@contextlib.contextmanager
def status() -> Iterator[Callable[[str], None]]:
    """Shows a status line. If training diverges, prints the reason and exits with status 1."""
    try:
        with status_line() as on_stage:
            yield on_stage
    except FloatingPointError as error:
        print_lines([f"tilefuse: {error}"], stderr=True)
        raise typer.Exit(1) from error


def encoder_with_progress(
    name: str | None, device: str, on_stage: Callable[[str], None], *, needed: bool
) -> "TextEncoder":
    """A text encoder that reports its progress on the status line."""
    from tilefuse.chainzrule.tables.encoder import TextEncoder

    def progress(done: int, total: int) -> None:
        on_stage(f"Encoding texts: {done:,} of {total:,}")

    if needed:
        on_stage("Loading the text encoder, which is downloaded on its first use")
    return TextEncoder(name, device, progress=progress)


def print_table_summary(summary: dict[str, Any]) -> None:
    columns = summary["columns"]
    shown = [x for x in columns if len(columns) <= _MAX_LISTED_COLUMNS or x["kind"] != "number"]
    rows = [(x["position"], x["name"], x["kind"], x["missing"] or "", x["remark"]) for x in shown]
    if len(shown) < len(columns):
        rows.append(("", f"{len(columns) - len(shown):,} more", "number", "", ""))
    print_table(
        ("", "column", "read as", "missing", ""), [[*map(printable, row)] for row in rows], ["missing"]
    )
    classes = summary["classes"] or []
    named = (" < " if summary["task"] == "ordinal" else ", ").join(
        classes[:12] + ["..."] * (len(classes) > 12)
    )
    task = f"{summary['task']} of {summary['target']}" + (f" ({named})" if classes else "")
    print_lines(
        [
            *summary["notes"],
            f"{summary['rows']:,} rows, with {'a' if summary['header'] else 'no'} header. Task: {task}.",
        ]
    )


def print_confusion(counts: list[list[int]] | None, classes: list[str]) -> None:
    if counts and len(classes) <= _MAX_CONFUSION_CLASSES:
        names = [printable(x) for x in classes]
        rows = [(name, *(f"{x:,}" for x in row)) for name, row in zip(names, counts, strict=True)]
        print_table(("true \\ predicted", *names), rows, numeric=names)


def print_importances(shares: dict[str, float]) -> None:
    largest = max(shares.values()) or 1
    mark = "█" if console().encoding.startswith("utf") else "#"
    leading = list(shares.items())[:_LEADING_COLUMNS]
    rows = [(printable(name), f"{x:.0%}", mark * round(_BAR_WIDTH * x / largest)) for name, x in leading]
    print_table(("leading columns", "share", ""), rows, numeric=["share"])


def format_metrics(metrics: dict[str, float | None]) -> dict[str, str]:
    return {METRICS[key][0]: "-" if x is None else METRICS[key][1].format(x) for key, x in metrics.items()}


def baseline_name(metrics: dict[str, float | None]) -> str:
    return "always the commonest class" if "accuracy" in metrics else "always the mean"
