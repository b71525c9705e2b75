"""The typer application, which registers the commands."""

from collections.abc import Callable
from typing import Annotated

import typer

import tilefuse
from tilefuse.cli.bench import BenchCommand, bench
from tilefuse.cli.chainz import chainz
from tilefuse.cli.check import check
from tilefuse.cli.dedup import dedup
from tilefuse.cli.demo import demo
from tilefuse.cli.embed import embed
from tilefuse.cli.eval import evaluate
from tilefuse.cli.info import info
from tilefuse.cli.track import track
from tilefuse.cli.train import train
from tilefuse.cli.tune import tune

app = typer.Typer(
    help=tilefuse.__doc__,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo,
    "train": train,
    "eval": evaluate,
    "embed": embed,
    "track": track,
    "dedup": dedup,
    "info": info,
    "check": check,
    "bench": bench,
    "tune": tune,
}
for name, command in COMMANDS.items():
    app.command(name, cls=BenchCommand if command is bench else None)(command)
app.add_typer(chainz, name="chainz")


def _print_version(requested: bool) -> None:
    if requested:
        print(f"tilefuse {tilefuse.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass
