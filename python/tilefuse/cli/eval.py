import itertools
import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from tilefuse.cli.errors import UsageError, as_usage_error, require_extra, require_image_path
from tilefuse.cli.terminal import SOURCE_HELP, console, one_or_several, print_table, status_line
from tilefuse.utils.printing import MEASURES, printable

_CURVE_FRACTIONS = (0.01, 0.03, 0.1, 0.3, 1.0)
_DENSE_PROTOCOLS = ("segmentation", "detection", "instances", "multilabel")


def evaluate(
    run: Annotated[str, typer.Argument(help=SOURCE_HELP)],
    data: Annotated[
        list[str],
        typer.Option(
            metavar="PATH",
            help="Labelled images in any format that `train` reads, or masks or boxes as VOC or COCO.",
        ),
    ],
    protocol: Annotated[
        str,
        typer.Option(help="knn, linear, finetune, layers, segmentation, detection, instances or multilabel."),
    ] = "knn",
    fraction: Annotated[
        list[float] | None,
        typer.Option(help="The fraction of the labels to use, such as 0.01. Repeat it for a curve."),
    ] = None,
    validation: Annotated[
        bool,
        typer.Option("--validation", help="Score on held-out training images instead of the test set."),
    ] = False,
    no_untrained: Annotated[bool, typer.Option("--no-untrained", help="Skip the baseline.")] = False,
    epochs: Annotated[
        int | None, typer.Option(min=1, help="Epochs, for the protocols that train the encoder.")
    ] = None,
    freeze: Annotated[
        int, typer.Option(min=0, help="Freeze the first N blocks. The untrained baseline is never frozen.")
    ] = 0,
    image_size: Annotated[
        int | None,
        typer.Option(min=1, help="The input size in pixels; for masks and boxes, the longer side."),
    ] = None,
    curve: Annotated[
        Path | None,
        typer.Option(
            help="Save a plot of the score by label fraction (default: 1, 3, 10, 30 and 100%) or by layer."
        ),
    ] = None,
    neighbours: Annotated[Path | None, typer.Option(help="Save a picture of nearest neighbours.")] = None,
    predictions: Annotated[
        Path | None, typer.Option(help="Save a picture of predicted masks or boxes.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="For finetune: a new folder that gets the classifier.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds the choice of labels.")] = 0,
) -> None:
    """Score an encoder on labelled images, beside its starting weights or the same encoder untrained."""
    require_extra("timm", "safetensors", "PIL")
    if protocol in _DENSE_PROTOCOLS:
        require_extra("torchvision", "torchmetrics", "pycocotools")
    named = {"--curve": curve, "--neighbours": neighbours, "--predictions": predictions}
    pictures = {option: path for option, path in named.items() if path is not None}
    for option, path in pictures.items():
        require_image_path(option, path)
    for first, second in itertools.combinations(pictures, 2):
        if os.path.realpath(pictures[first]) == os.path.realpath(pictures[second]):
            raise UsageError(f"{second} would overwrite {pictures[second]}, which is also given to {first}")
    from tilefuse import evaluation

    with as_usage_error(), status_line() as on_stage:
        result = evaluation.evaluate(
            run,
            one_or_several(data),
            protocol,
            fraction=fraction or (_CURVE_FRACTIONS if curve and protocol != "layers" else 1.0),
            validation=validation,
            untrained=not no_untrained,
            epochs=epochs,
            freeze=freeze,
            image_size=image_size,
            neighbours=neighbours,
            predictions=predictions,
            curve=curve,
            out=out,
            device=device,
            seed=seed,
            on_stage=on_stage,
        )
    if as_json:
        print(json.dumps(result))
    else:
        _print_scores(result)
        if out is not None:
            print(f"Saved the classifier in {printable(out)}.")


def _print_scores(result: dict[str, Any]) -> None:
    (_print_layers if "layers" in result else _print_curve)(result)
    if "per_class" in result:
        _print_classes(result)
    sizes = result["sizes"]
    console().print(
        f"{result['protocol']}: {result['classes']} classes, {sizes['train']} training images, "
        f"scored on {sizes['scored']} {result['scored_on']} images.",
        *result["notes"],
        sep="\n",
    )


def _print_curve(result: dict[str, Any]) -> None:
    metrics = {key: title for key, title in MEASURES.items() if key in result}
    rows = []
    for point in result["curve"]:
        for name, score in _scores_by_encoder(point).items():
            cells = (_percent(score[key]) for key in metrics)
            settings = ", ".join(f"{key} {value:g}" for key, value in score["settings"].items())
            rows.append((_label_count(point) if score is point else "", name, *cells, settings))
    header = ("labels", "encoder", *metrics.values(), "settings")
    print_table(header, rows, numeric=("labels", *metrics.values()))


def _print_layers(result: dict[str, Any]) -> None:
    rows = []
    for point in result["curve"]:
        for layer in point["layers"]:
            pooled = f"{layer['features'] // layer['grid'] ** 2}×{layer['grid']}×{layer['grid']}"
            cells = (_percent(score["top1"]) for score in _scores_by_encoder(layer).values())
            labels = _label_count(point) if layer["block"] == 1 else ""
            rows.append((labels, str(layer["block"]), layer["name"], pooled, *cells))
    titles = [f"{name} top-1" for name in _scores_by_encoder(result)]
    header = ("labels", "block", "ends at", "features", *titles)
    print_table(header, rows, numeric=("labels", "block", "features", *titles))


def _print_classes(result: dict[str, Any]) -> None:
    scores = _scores_by_encoder(result)
    titles = [f"{name} {'IoU' if 'miou' in result else 'AP'}" for name in scores]
    rows = [
        (printable(name), *(_percent(score["per_class"][name]) for score in scores.values()))
        for name in result["per_class"]
    ]
    print_table(("class", *titles), rows, numeric=titles)


def _scores_by_encoder(point: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {"trained": point} | {name: point[name] for name in ("start", "untrained") if point.get(name)}


def _label_count(point: dict[str, Any]) -> str:
    return f"{point['sizes']['labelled']} ({100 * point['fraction']:g}%)"


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}%"
