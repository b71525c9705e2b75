import math
from pathlib import Path
from typing import Annotated

import typer

from tilefuse.cli.refusals import RefusalError, require_extra, require_picture


def demo(
    out: Annotated[Path, typer.Option(help="Where to save the picture.")] = Path("tilefuse-demo.png"),
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds the weights and batches.")] = 0,
    scale: Annotated[float, typer.Option(help="Multiplies the training steps.")] = 1.0,
) -> None:
    """Train small SimCLR, MAE, colourisation and ChainzRule models on real data, and draw the results."""
    if not 0 < scale < math.inf:
        raise RefusalError(f"--scale must be positive and finite; got {scale}")
    require_extra("sklearn", "PIL")
    require_picture("--out", out)
    from tilefuse.demo import run

    run(out, seed, scale)
