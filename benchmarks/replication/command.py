"""Command-line options and result handling that the replication scripts share."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from tilefuse.bench.machine import describe_machine
from tilefuse.utils.devices import find_device

RESULTS = Path(__file__).parents[1] / "results" / "replication"


def positive(kind: type) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0; got {text}")
        return value

    return number


def create_parser(name: str, doc: str, *, data: str, seeds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m benchmarks.replication.{name}", description=doc.splitlines()[0]
    )
    parser.add_argument("--data", type=Path, required=True, help=data)
    parser.add_argument(
        "--device", default="auto", help="cpu, cuda or cuda:N; by default a GPU if there is one"
    )
    parser.add_argument(
        "--seeds", type=positive(int), default=seeds, help=f"the number of seeds; by default {seeds}"
    )
    parser.add_argument("--json", type=Path, default=RESULTS / f"{name}.json", help="the results file")
    return parser


def run(
    parser: argparse.ArgumentParser,
    command_line: Sequence[str] | None,
    measure: Callable[[argparse.Namespace], dict],
    markdown: Callable[[dict], str],
) -> None:
    """Writes the results, and prints their table. Bad input ends in one line that names the cause."""
    arguments = parser.parse_args(command_line)
    try:
        arguments.device = find_device(arguments.device)
        if arguments.json.suffix != ".json" or arguments.json.is_dir():
            raise ValueError(f"--json must name a .json file; got {arguments.json}")
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        results = {"machine": describe_machine(), "device": str(arguments.device), **measure(arguments)}
    except (ValueError, OSError, FloatingPointError) as error:
        parser.exit(2, f"error: {error}\n")
    arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    print(markdown(results))


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
