from pathlib import Path
from typing import Annotated

import typer

from tilefuse.cli.errors import UsageError, as_usage_error, require_extra
from tilefuse.cli.terminal import SOURCE_HELP, status_line
from tilefuse.utils.printing import printable


def dedup(
    folder: Annotated[Path, typer.Argument(help="A folder of images. Nothing in it is changed.")],
    encoder: Annotated[str, typer.Option(help=SOURCE_HELP)],
    threshold: Annotated[
        float, typer.Option(help="Images with at least this cosine similarity are duplicates.")
    ] = 0.95,
    out: Annotated[
        Path | None, typer.Option(help="A new folder for links to the kept images, and duplicates.json.")
    ] = None,
    copy: Annotated[bool, typer.Option("--copy", help="Copy into --out instead of linking.")] = False,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
) -> None:
    """List a folder's near-duplicate images, and make a new folder without them."""
    require_extra("timm", "safetensors", "PIL")
    if copy and out is None:
        raise UsageError("--copy needs --out")
    from tilefuse.curation import deduplicate

    with as_usage_error(), status_line("Comparing the images"):
        found = deduplicate(folder, encoder, threshold=threshold, out=out, copy=copy, device=device)
    for kept, dropped in found.groups.items():
        print(f"keep {printable(kept)}")
        for name, cosine in dropped.items():
            print(f"  {cosine:.3f} {printable(name)}")
    duplicates = sum(map(len, found.groups.values()))
    print(
        f"Kept: {len(found.kept)}. Near-duplicates: {duplicates}. Groups: {len(found.groups)}. "
        f"Unreadable: {len(found.unreadable)}."
    )
    if duplicates > len(found.kept):
        print("Most images were dropped. If they are not alike, raise --threshold or use a better encoder.")
    if out is None:
        print("Nothing was written; --out makes a folder of the kept images.")
    else:
        print(f"The kept images are {'copied to' if copy else 'linked in'} {printable(out)}.")
