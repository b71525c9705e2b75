from pathlib import Path
from typing import Annotated

import typer

from tilefuse.cli.errors import as_usage_error, require_extra
from tilefuse.cli.terminal import SOURCE_HELP, one_or_several
from tilefuse.utils.printing import printable


def embed(
    source: Annotated[str, typer.Argument(help=SOURCE_HELP)],
    data: Annotated[
        list[str],
        typer.Option(metavar="PATH", help="Images in any format that `train` reads. Repeat it for more."),
    ],
    out: Annotated[Path, typer.Option(help="The .npz or .parquet file to write.")],
    patches: Annotated[bool, typer.Option("--patches", help="Also write each patch's features.")] = False,
    image_size: Annotated[
        int | None, typer.Option(min=1, help="The input size in pixels. Default: the encoder's own.")
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Images in a forward pass.")] = 64,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
) -> None:
    """Write each image's features and name to a file."""
    require_extra("timm", "safetensors", "PIL")
    from tilefuse import evaluation
    from tilefuse.training.display import Display

    with as_usage_error(), Display(quiet=False).counting("Embedding") as on_progress:
        written = evaluation.embed(
            source,
            one_or_several(data),
            out,
            patches=patches,
            image_size=image_size,
            batch_size=batch_size,
            device=device,
            on_progress=on_progress,
        )
    print(
        f"Saved {written.rows:,} embeddings of {written.width} features in {printable(out)}. "
        f"Unreadable: {len(written.unreadable)}."
    )
