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
    from tilefuse.demo.experiment import Context, Outcome, Timing

EXPERIMENTS = (simclr.run, mae.run, video_color.run, chainzrule.run)


def run(out: Path, seed: int = 0, scale: float = 1.0, *, validation: bool = False) -> list[Outcome]:
    """Trains and scores four small models, times each op, prints the results and saves a figure.

    The models are SimCLR, MAE, video colourisation and ChainzRule. They train on the CPU, on data that ships
    with scikit-learn.

    Args:
        out: Where to save the figure.
        seed: Seeds the initial weights and the batches. The data splits do not depend on it.
        scale: Multiplier for the number of training steps.
        validation: Score on the validation split, which is for choosing hyperparameters, instead of the
            held-out test split.

    Returns:
        One `Outcome` per model, with its `title` and its `comparisons` with baselines.

    Example:
        The benchmark of the ops makes even a short run too slow for a doctest.

        >>> from pathlib import Path
        >>> from tilefuse import demo
        >>> outcomes = demo.run(Path("demo.png"), scale=0.25)  # doctest: +SKIP
        >>> [outcome.title for outcome in outcomes]  # doctest: +SKIP
        ['SimCLR', 'MAE', 'Video colourisation', 'ChainzRule']
    """
    if not 0 < scale < math.inf:
        raise ValueError(f"scale must be a positive number; got {scale}")
    split = "validation" if validation else "held-out"
    console = Console(highlight=False)

    outcomes = []
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), "loss {task.fields[loss]:.3f}"
    with Progress(*columns, TimeElapsedColumn(), console=console, refresh_per_second=4) as progress:
        for experiment in EXPERIMENTS:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)  # for the initial weights
                outcomes.append(experiment(Context(seed, scale, split, progress)))
    console.print("", tables.scores(outcomes, split))

    with console.status("Timing the ops"):
        timings = [
            Timing(x.op, x.case, x.seconds, min(x.peer_seconds.values())) for x in bench.quick_results()
        ]
    console.print("", tables.times(timings))

    with console.status("Drawing"):
        picture.figure(outcomes, timings, split).savefig(out)
    console.print(f"\nThe picture is {out}", markup=False, soft_wrap=True)
    return outcomes
