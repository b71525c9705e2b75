import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

from tilefuse.cli.refusals import RefusalError, refusing, require_extra, require_picture
from tilefuse.cli.terminal import console, print_table

_CURVE = (0.01, 0.03, 0.1, 0.3, 1.0)


def evaluate(
    run: Annotated[str, typer.Argument(help="A run folder, an encoder folder, or a timm model's name.")],
    data: Annotated[Path, typer.Option(help="Labelled images, in any form that `train` reads.")],
    protocol: Annotated[str, typer.Option(help="knn, linear or finetune.")] = "knn",
    fraction: Annotated[
        list[float] | None,
        typer.Option(help="The share of the labels to use, such as 0.01. Repeat it for a curve."),
    ] = None,
    validation: Annotated[
        bool,
        typer.Option("--validation", help="Score held-out training images, and leave the test part unread."),
    ] = False,
    no_untrained: Annotated[bool, typer.Option("--no-untrained", help="Skip the untrained encoder.")] = False,
    epochs: Annotated[int | None, typer.Option(min=1, help="The length of fine-tuning.")] = None,
    curve: Annotated[
        Path | None, typer.Option(help="Save a plot over the fractions: by default 1, 3, 10, 30 and 100%.")
    ] = None,
    neighbours: Annotated[Path | None, typer.Option(help="Save a picture of nearest neighbours.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, and no table.")] = False,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds the choice of labels.")] = 0,
) -> None:
    """Score an encoder on labelled images, beside the same encoder untrained."""
    require_extra("timm", "safetensors", "PIL")
    for option, path in {"--curve": curve, "--neighbours": neighbours}.items():
        if path is not None:
            require_picture(option, path)
    if curve and neighbours and os.path.realpath(curve) == os.path.realpath(neighbours):
        raise RefusalError(f"--neighbours would overwrite {neighbours}, which --curve names too")
    from tilefuse import evaluation

    with refusing(), _status() as on_stage:
        result = evaluation.evaluate(
            run,
            data,
            protocol,
            fraction=fraction or (_CURVE if curve else 1.0),
            validation=validation,
            untrained=not no_untrained,
            epochs=epochs,
            neighbours=neighbours,
            curve=curve,
            device=device,
            seed=seed,
            on_stage=on_stage,
        )
    if as_json:
        print(json.dumps(result))
    else:
        _print_scores(result)


@contextlib.contextmanager
def _status() -> Iterator[Callable[[str], None]]:
    """A line that only a terminal shows, and that is gone at the end."""
    with console(stderr=True).status("") as status:
        yield lambda stage: status.update(Text(stage))


def _print_scores(result: dict[str, Any]) -> None:
    rows = []
    for point in result["curve"]:
        labels = f"{point['sizes']['labelled']} ({100 * point['fraction']:g}%)"
        for name, score in {"trained": point, "untrained": point["untrained"]}.items():
            if score is not None:
                top1, top5 = ("-" if x is None else f"{x:.1f}%" for x in (score["top1"], score["top5"]))
                settings = ", ".join(f"{key} {value:g}" for key, value in score["settings"].items())
                rows.append((labels if score is point else "", name, top1, top5, settings))
    header = ("labels", "encoder", "top-1", "top-5", "settings")
    print_table(header, rows, figures=("labels", "top-1", "top-5"))
    sizes = result["sizes"]
    console().print(
        f"{result['protocol']}: {result['classes']} classes, {sizes['train']} training images, "
        f"scored on {sizes['scored']} {result['scored_on']} images.",
        *result["notes"],
        sep="\n",
    )
