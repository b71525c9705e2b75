"""The results as tables for the terminal."""

import torch
from rich import box
from rich.table import Column, Table

from tilefuse import backends
from tilefuse.demo.experiment import Outcome, Timing


def scores(outcomes: list[Outcome], split: str) -> Table:
    table = _table(f"What each model learned, on {split} data", ["measure", "model"], ["score", ""])
    for outcome in outcomes:
        table.add_row(outcome.title, style="bold")
        for comparison in outcome.comparisons:
            measure, best = comparison.measure, comparison.best()
            for name, value in comparison.values.items():
                verdict = "" if name not in best else "best" if len(best) == 1 else "tie"
                table.add_row(measure, name, comparison.form.format(value), f"[green]{verdict}")
                measure = ""
        table.add_section()
    return table


def times(timings: list[Timing]) -> Table:
    table = _table(times_title(), ["op", "case"], ["tilefuse", "PyTorch", "ratio"])
    for timing in timings:
        milliseconds = (f"{1e3 * seconds:.2f} ms" for seconds in (timing.seconds, timing.peer_seconds))
        table.add_row(timing.op, timing.case, *milliseconds, f"{timing.ratio:.1f}×")
    return table


def times_title() -> str:
    threads = torch.get_num_threads()
    where = f"{backends.forced() or 'native'} back end, {threads} CPU thread{'s' * (threads > 1)}"
    return f"Forward and backward beside eager PyTorch: {where}"


def _table(title: str, text_columns: list[str], numeric_columns: list[str]) -> Table:
    right = (Column(name, justify="right", no_wrap=True) for name in numeric_columns)
    return Table(
        *text_columns, *right, title=title, title_style="bold", box=box.HORIZONTALS, collapse_padding=True
    )
