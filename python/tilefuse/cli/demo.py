import math
from pathlib import Path
from typing import Annotated

import typer

from tilefuse.cli.errors import UsageError, require_extra, require_image_path


def demo(
    out: Annotated[Path, typer.Option(help="Where to save the figure.")] = Path("tilefuse-demo.png"),
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds the weights and batches.")] = 0,
    scale: Annotated[float, typer.Option(help="Multiplier for the number of training steps.")] = 1.0,
) -> None:
    """Train small SimCLR, MAE, colourisation and ChainzRule models on real data, and plot the results."""
    if not 0 < scale < math.inf:
        raise UsageError(f"--scale must be positive and finite; got {scale}")
    require_extra("sklearn", "PIL")
    require_image_path("--out", out)
    from tilefuse.demo import run

    run(out, seed, scale)
