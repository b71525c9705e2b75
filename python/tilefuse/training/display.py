"""What a run prints: a progress bar on a terminal, and elsewhere a plain line now and then."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from tilefuse.utils.printing import SECONDS_BETWEEN_LINES, printable


class Display:
    def __init__(self, *, quiet: bool) -> None:
        self.console = Console(quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = BarColumn(20), TextColumn("{task.description}", markup=False)
        shown = self.console.is_interactive and not quiet
        self.bar = Progress(*columns, console=self.console, refresh_per_second=2) if shown else None
        self.task = self.bar.add_task("", total=1) if self.bar else None
        self.printed_at = -math.inf

    def __enter__(self) -> Self:
        if self.bar:
            self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar:
            self.bar.stop()

    def say(self, text: str) -> None:
        self.console.print(printable(text))

    def show(
        self, step: int, progress: float, seconds: float, loss: float, speed: float, data_wait: float
    ) -> None:
        """`progress` is the fraction of the run that is done, in `seconds`."""
        left = timedelta(seconds=round(seconds / progress - seconds)) if progress else "?"
        text = f"{int(100 * progress):3}%  step {step}  loss {loss:.4f}  {speed:,.0f} images/s  {left} left"
        text += f"  data wait {data_wait:.0%}"
        self._report(progress, text)

    @contextlib.contextmanager
    def counting(self, what: str) -> Iterator[Callable[[int, int], None]]:
        """Shows a pass over images. Yields a function that takes how many are done, and of how many."""
        display, started = Display(quiet=self.console.quiet), time.monotonic()

        def advance_to(done: int, total: int) -> None:
            left = timedelta(seconds=round((time.monotonic() - started) * (total / done - 1)))
            display._report(done / total, f"{what}: {done:,} of {total:,} images  {left} left")

        with display:
            yield advance_to

    def _report(self, progress: float, text: str) -> None:
        if self.bar and self.task is not None:
            self.bar.update(self.task, completed=progress, description=text)
        elif progress == 1 or time.monotonic() - self.printed_at >= SECONDS_BETWEEN_LINES:
            self.printed_at = time.monotonic()
            self.say(text)
