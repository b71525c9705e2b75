"""How each op's time and memory grow from its usual size to ten times that. For Linux.

python -m benchmarks.growth [--ops OP ...] [--markdown FILE]
"""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.tables import table
from tilefuse.bench import cases
from tilefuse.bench.case import Case
from tilefuse.bench.memory import peak_bytes
from tilefuse.bench.tables import format_bytes
from tilefuse.bench.timing import time_steps
from tilefuse.bench.workload import Workload

CPU = torch.device("cpu")
FACTOR = 10

# Each op's case at a multiple of its usual size. Where a matrix of scores would be, both its sides grow.
CASES: dict[str, Callable[[int], Case]] = {
    "nt_xent": lambda n: cases.nt_xent.case("cpu", 1024 * n),
    "info_nce": lambda n: cases.info_nce.case("cpu", 256 * n, 65536 * n),
    "clip_loss": lambda n: cases.clip_loss.case("cpu", 1024 * n),
    "affinity_readout": lambda n: cases.affinity_readout.case("cpu", 8, 3072 * n, 1024 * n),
    "masked_mse": lambda n: cases.masked_mse.case("cpu", 128 * n),
    "gather_tokens": lambda n: cases.gather_tokens.case("cpu", 128 * n),
    "embed_visible": lambda n: cases.embed_visible.case("cpu", 64 * n),
    "scatter_tokens": lambda n: cases.scatter_tokens.case("cpu", 128 * n),
    "poly": lambda n: cases.poly.case("cpu", 4096 * n, 1024),
    "dual_stream": lambda n: cases.dual_stream.case("cpu", 128 * n, (768, 128, 128)),
    "dino_loss": lambda n: cases.dino_loss.case("cpu", 32 * n, 65536),
    "dino_head_loss": lambda n: cases.dino_head_loss.case("cpu", 64 * n, 65536),
    "ibot_loss": lambda n: cases.ibot_loss.case("cpu", 2048 * n, 8192),
    "ibot_head_loss": lambda n: cases.ibot_head_loss.case("cpu", 2048 * n, 8192),
    "koleo": lambda n: cases.koleo.case("cpu", 1024 * n),
    "sinkhorn": lambda n: cases.sinkhorn.case("cpu", 256 * n, 65536),
    "ema_update_": lambda n: cases.ema_update.case("cpu", 384, 12 * n),
    "knn": lambda n: cases.knn.case("cpu", 1000 * n, 50000),
    "propagate_labels": lambda n: cases.propagate_labels.case("cpu", 8 * n, 60, 107, 12),
    "render_views": lambda n: cases.render_views.case("cpu", "SimCLR", 16 * n),
}


@dataclass(frozen=True)
class Growth:
    work: float  # the large case's over the usual one's
    time: float
    peaks: tuple[int | None, ...]  # in bytes, of each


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
