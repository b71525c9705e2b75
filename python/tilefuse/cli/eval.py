import itertools
import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from tilefuse.cli.refusals import RefusalError, refusing, require_extra, require_picture
from tilefuse.cli.terminal import console, print_table, stage_line
from tilefuse.utils.printing import MEASURES, printable

_CURVE = (0.01, 0.03, 0.1, 0.3, 1.0)
_DENSE = ("segmentation", "detection")


def evaluate(
    run: Annotated[str, typer.Argument(help="A run folder, an encoder folder, or a timm model's name.")],
    data: Annotated[
        Path,
        typer.Option(
            help="Labelled images, in any form that `train` reads; or masks or boxes, as VOC or COCO."
        ),
    ],
    protocol: Annotated[
        str, typer.Option(help="knn, linear, finetune, layers, segmentation or detection.")
    ] = "knn",
    fraction: Annotated[
        list[float] | None,
        typer.Option(help="The share of the labels to use, such as 0.01. Repeat it for a curve."),
    ] = None,
    validation: Annotated[
        bool,
        typer.Option("--validation", help="Score held-out training images, and leave the test part unread."),
    ] = False,
    no_untrained: Annotated[bool, typer.Option("--no-untrained", help="Skip the untrained encoder.")] = False,
    epochs: Annotated[
        int | None, typer.Option(min=1, help="The length of training, where the encoder trains.")
    ] = None,
    freeze: Annotated[
        int, typer.Option(min=0, help="Freeze this many first blocks. The untrained encoder trains whole.")
    ] = 0,
    image_size: Annotated[
        int | None,
        typer.Option(min=1, help="The input's size; for masks and boxes, the images' longer side."),
    ] = None,
    curve: Annotated[
        Path | None,
        typer.Option(
            help="Save a plot over the fractions (by default 1, 3, 10, 30 and 100%), or the layers."
        ),
    ] = None,
    neighbours: Annotated[Path | None, typer.Option(help="Save a picture of nearest neighbours.")] = None,
    predictions: Annotated[Path | None, typer.Option(help="Save a picture of masks or boxes.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, and no table.")] = False,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds the choice of labels.")] = 0,
) -> None:
    """Score an encoder on labelled images, beside the same encoder untrained."""
    require_extra("timm", "safetensors", "PIL")
    if protocol in _DENSE:
        require_extra("torchvision", "torchmetrics", "pycocotools")
    named = {"--curve": curve, "--neighbours": neighbours, "--predictions": predictions}
    pictures = {option: path for option, path in named.items() if path is not None}
    for option, path in pictures.items():
        require_picture(option, path)
    for first, second in itertools.combinations(pictures, 2):
        if os.path.realpath(pictures[first]) == os.path.realpath(pictures[second]):
            raise RefusalError(f"{second} would overwrite {pictures[second]}, which {first} names too")
    from tilefuse import evaluation

    with refusing(), stage_line() as on_stage:
        result = evaluation.evaluate(
            run,
            data,
            protocol,
            fraction=fraction or (_CURVE if curve and protocol != "layers" else 1.0),
            validation=validation,
            untrained=not no_untrained,
            epochs=epochs,
            freeze=freeze,
            image_size=image_size,
            neighbours=neighbours,
            predictions=predictions,
            curve=curve,
            device=device,
            seed=seed,
            on_stage=on_stage,
        )
    if as_json:
        print(json.dumps(result))
    else:
        _print_scores(result)


def _print_scores(result: dict[str, Any]) -> None:
    (_print_layers if "layers" in result else _print_points)(result)
    if "per_class" in result:
        _print_classes(result)
    sizes = result["sizes"]
    console().print(
        f"{result['protocol']}: {result['classes']} classes, {sizes['train']} training images, "
        f"scored on {sizes['scored']} {result['scored_on']} images.",
        *result["notes"],
        sep="\n",
    )


def _print_points(result: dict[str, Any]) -> None:
    measures = {key: title for key, title in MEASURES.items() if key in result}
    rows = []
    for point in result["curve"]:
        for name, score in _scores(point).items():
            figures = (_percent(score[key]) for key in measures)
            settings = ", ".join(f"{key} {value:g}" for key, value in score["settings"].items())
            rows.append((_labels(point) if score is point else "", name, *figures, settings))
    header = ("labels", "encoder", *measures.values(), "settings")
    print_table(header, rows, figures=("labels", *measures.values()))


def _print_layers(result: dict[str, Any]) -> None:
    rows = []
    for point in result["curve"]:
        for layer in point["layers"]:
            pooled = f"{layer['features'] // layer['grid'] ** 2}×{layer['grid']}×{layer['grid']}"
            figures = (_percent(score["top1"]) for score in _scores(layer).values())
            labels = _labels(point) if layer["block"] == 1 else ""
            rows.append((labels, str(layer["block"]), layer["name"], pooled, *figures))
    titles = [f"{name} top-1" for name in _scores(result)]
    header = ("labels", "block", "ends at", "features", *titles)
    print_table(header, rows, figures=("labels", "block", "features", *titles))


def _print_classes(result: dict[str, Any]) -> None:
    scores = _scores(result)
    titles = [f"{name} {'IoU' if 'miou' in result else 'AP'}" for name in scores]
    rows = [
        (printable(name), *(_percent(score["per_class"][name]) for score in scores.values()))
        for name in result["per_class"]
    ]
    print_table(("class", *titles), rows, figures=titles)


def _scores(point: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {"trained": point} | ({"untrained": point["untrained"]} if point["untrained"] else {})


def _labels(point: dict[str, Any]) -> str:
    return f"{point['sizes']['labelled']} ({100 * point['fraction']:g}%)"


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}%"
