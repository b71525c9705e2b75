"""Terminal output that the commands share: the console, status line and tables."""

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tilefuse.utils.printing import SECONDS_BETWEEN_LINES, printable

SOURCE_HELP = "A run, an encoder folder, a timm name, or a transformers name such as facebook/dinov2-small."


def console(*, stderr: bool = False) -> Console:
    """A console that prints text literally, with no markup. Redirected output is 200 columns wide."""
    output = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not output.is_terminal:
        output.width = 200
    return output


def option(panel: str, text: str, *names: str, **options: Any) -> Any:
    """A typer option, listed under `panel` in --help."""
    return typer.Option(*names, help=text, rich_help_panel=panel, **options)


def one_or_several(paths: list[str]) -> str | list[str]:
    """The values of a repeatable --data, as the library takes them."""
    return paths[0] if len(paths) == 1 else paths


@contextlib.contextmanager
def status_line(stage: str = "") -> Iterator[Callable[[str], None]]:
    """Yields a function that updates a temporary status line. Off a terminal it is printed now and then."""
    output = console(stderr=True)
    if output.is_interactive:
        with output.status(Text(stage)) as status:
            yield lambda stage: status.update(Text(stage))
        return
    latest, done, started = [stage], threading.Event(), time.monotonic()

    def report() -> None:
        while not done.wait(SECONDS_BETWEEN_LINES):
            output.print(
                printable(f"{latest[0] or 'Working'} ({time.monotonic() - started:.0f} s)"), soft_wrap=True
            )

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield lambda stage: latest.__setitem__(0, stage)
    finally:
        done.set()
        thread.join()


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], numeric: Collection[str] = ()) -> None:
    """Prints a table. Columns named in `numeric` are right-aligned, and a one-cell row is a heading."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in header:
        is_numeric = name in numeric
        table.add_column(name, justify="right" if is_numeric else "left", no_wrap=is_numeric, overflow="fold")
    for row in rows:
        table.add_row(*row, style="bold cyan" if len(row) == 1 else None)
    console().print(table)
