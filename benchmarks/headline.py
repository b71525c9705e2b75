"""Draws the README's plot from the run that `make bench` recorded.

It shows a few ops, each in the case with its lowest ratio, and gives the range of all the run's ratios.

python benchmarks/headline.py
"""

import statistics
from pathlib import Path

from tilefuse.bench.plot import save_plot
from tilefuse.bench.reports import Report, load_report, results_of
from tilefuse.bench.tables import format_ratio

RESULTS = Path(__file__).parent / "results"
SHOWN = ["nt_xent", "clip_loss", "info_nce", "masked_mse", "dino_head_loss", "dual_stream"]


def headline(report: Report) -> Report:
    """Raises ValueError if the run lacks one of the ops, or a time for one of their peers."""
    cases = list(zip(results_of(report), report["results"], strict=True))
    shown = []
    for op in SHOWN:
        compared = [(result, entry) for result, entry in cases if result.op == op and result.peers]
        if not compared:
            raise ValueError(f"the run has no case of {op} beside its peers")
        for result, _ in compared:
            if result.absent_peers:
                raise ValueError(f"{result.title} has no time for {' or '.join(result.absent_peers)}")
        _, entry = min(compared, key=lambda pair: pair[0].ratio)
        shown.append(entry | {"target": None})
    return report | {"results": shown}


def note(report: Report) -> str:
    ratios = [result.ratio for result in results_of(report) if result.ratio]
    low, median, high = map(format_ratio, (min(ratios), statistics.median(ratios), max(ratios)))
    return (
        f"Each op at its lowest ratio. All {len(ratios)} cases of the run: {low} to {high}, "
        f"median {median}. Our memory leaves out up to 8 MiB of scratch a thread."
    )


if __name__ == "__main__":
    run = load_report(RESULTS / "cpu.json")
    save_plot(headline(run), RESULTS / "headline.png", note(run))
