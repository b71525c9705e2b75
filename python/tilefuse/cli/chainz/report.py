"""What the commands tell of a table and of a score."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import typer

from tilefuse.cli.terminal import console, print_table, stage_line
from tilefuse.utils.printing import printable

if TYPE_CHECKING:
    from tilefuse.chainzrule.tables.encoder import TextEncoder

MEASURES = {
    "accuracy": ("accuracy", "{:.1f}%"),
    "balanced_accuracy": ("balanced accuracy", "{:.1f}%"),
    "r2": ("R²", "{:.3f}"),
    "rmse": ("RMS error", "{:,.5g}"),
    "mae": ("mean error", "{:,.5g}"),
}
_MOST_COLUMNS = 40  # past this, plain numbers are counted and not listed


def say(lines: Iterable[str], *, stderr: bool = False) -> None:
    for line in lines:
        console(stderr=stderr).print(printable(line), soft_wrap=True)


@contextlib.contextmanager
def status() -> Iterator[Callable[[str], None]]:
    """Around the slow work: a line that only a terminal shows, and a plain message if training diverges."""
    try:
        with stage_line() as on_stage:
            yield on_stage
    except FloatingPointError as error:
        say([f"tilefuse: {error}"], stderr=True)
        raise typer.Exit(1) from error


def shown_encoder(
    name: str | None, device: str, on_stage: Callable[[str], None], *, needed: bool
) -> "TextEncoder":
    """An encoder that tells the status line what it is doing."""
    from tilefuse.chainzrule.tables.encoder import TextEncoder

    def progress(done: int, total: int) -> None:
        on_stage(f"Encoding texts: {done:,} of {total:,}")

    if needed:
        on_stage("Loading the text encoder, which is downloaded on its first use")
    return TextEncoder(name, device, progress=progress)


def print_reading(summary: dict[str, Any]) -> None:
    columns = summary["columns"]
    listed = [x for x in columns if len(columns) <= _MOST_COLUMNS or x["kind"] != "number"]
    rows = [(x["position"], x["name"], x["kind"], x["missing"] or "", x["remark"]) for x in listed]
    if len(listed) < len(columns):
        rows.append(("", f"{len(columns) - len(listed):,} more", "number", "", ""))
    print_table(
        ("", "column", "read as", "missing", ""), [[*map(printable, row)] for row in rows], ["missing"]
    )
    classes = summary["classes"] or []
    named = (" < " if summary["task"] == "ordinal" else ", ").join(
        classes[:12] + ["..."] * (len(classes) > 12)
    )
    task = f"{summary['task']} of {summary['target']}" + (f" ({named})" if classes else "")
    say(
        [
            *summary["notes"],
            f"{summary['rows']:,} rows, with {'a' if summary['header'] else 'no'} header. Task: {task}.",
        ]
    )


def figures(measures: dict[str, float | None]) -> dict[str, str]:
    return {MEASURES[key][0]: "-" if x is None else MEASURES[key][1].format(x) for key, x in measures.items()}


def baseline_name(measures: dict[str, float | None]) -> str:
    return "always the commonest class" if "accuracy" in measures else "always the mean"
