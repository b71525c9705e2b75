"""`tilefuse demo`: trains four small models through the fused ops, on the data that scikit-learn ships."""

import math
from pathlib import Path

import torch

from tilefuse import bench
from tilefuse.utils.extras import train_extra

with train_extra():
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    from tilefuse.demo import chainzrule, mae, picture, simclr, tables, video_color
    from tilefuse.demo.experiment import Outcome, Setting, Timing

EXPERIMENTS = (simclr.run, mae.run, video_color.run, chainzrule.run)


def run(out: Path, seed: int = 0, scale: float = 1.0, *, validation: bool = False) -> list[Outcome]:
    """Trains and scores each model, times each op, prints the results, and saves their picture as `out`.

    `scale` multiplies the training steps. With `validation` the scores come from the part of the data that is
    meant for choosing settings, and the held-out part is not used.
    """
    if not 0 < scale < math.inf:
        raise ValueError(f"scale must be a positive number; got {scale}")
    part = "validation" if validation else "held-out"
    console = Console(highlight=False)

    outcomes = []
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), "loss {task.fields[loss]:.3f}"
    with Progress(*columns, TimeElapsedColumn(), console=console, refresh_per_second=4) as progress:
        for experiment in EXPERIMENTS:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)  # for the first weights
                outcomes.append(experiment(Setting(seed, scale, part, progress)))
    console.print("", tables.scores(outcomes, part))

    with console.status("Timing the ops"):
        timings = [
            Timing(x.op, x.case, x.seconds, min(x.peer_seconds.values())) for x in bench.quick_results()
        ]
    console.print("", tables.times(timings))

    with console.status("Drawing"):
        picture.figure(outcomes, timings, part).savefig(out)
    console.print(f"\nThe picture is {out}", markup=False, soft_wrap=True)
    return outcomes
