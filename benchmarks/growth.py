"""How each op's time and memory grow from its usual size to ten times that. Needs Linux.

python -m benchmarks.growth [--ops OP ...] [--markdown FILE]
"""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.tables import table
from tilefuse.bench.memory import peak_bytes
from tilefuse.bench.tables import format_bytes
from tilefuse.bench.timing import time_steps
from tilefuse.bench.workload import Workload
from tilefuse.opinfo import op_infos
from tilefuse.opinfo.core import Case

CPU = torch.device("cpu")
FACTOR = 10

# Op -> its case at n times the usual size.
CASES: dict[str, Callable[[int], Case]] = {
    info.name: info.growth for info in op_infos(first=["nt_xent", "info_nce", "clip_loss"])
}


@dataclass(frozen=True)
class Growth:
    work: float  # large / usual
    time: float  # large / usual
    peaks: tuple[int | None, ...]  # peak bytes: (usual, large)


def growth(usual: Case, large: Case, seconds: float) -> Growth:
    steps = {"usual": Workload(usual, CPU).ours, "large": Workload(large, CPU).ours}
    times = {name: statistics.median(samples) for name, samples in time_steps(steps, CPU, seconds).items()}
    return Growth(
        work=(large.flops or large.traffic) / (usual.flops or usual.traffic),
        time=times["large"] / times["usual"],
        peaks=tuple(peak_bytes(step, CPU) for step in steps.values()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--markdown", type=Path)
    options = parser.parse_args()
    rows = []
    for op in options.ops:
        large = CASES[op](FACTOR)
        grown = growth(CASES[op](1), large, seconds=2)
        rows.append([large, f"{grown.work:.0f}×", f"{grown.time:.1f}×", *map(format_bytes, grown.peaks)])
    text = table(["the large case", "work", "time", "usual memory", "its memory"], rows)
    print(text)
    if options.markdown:
        options.markdown.write_text(text + "\n")


if __name__ == "__main__":
    main()
