"""A dense task over both encoders and each fraction of the labelled images."""

import math
import os
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tilefuse.data.layouts import open_scenes
from tilefuse.data.scenes import Scene, Scenes, size_text
from tilefuse.evaluation import results
from tilefuse.evaluation.blocks import Block, find_blocks, first_blocks
from tilefuse.evaluation.dense.canvas import MULTIPLE, Canvas
from tilefuse.evaluation.dense.fitting import Fitting
from tilefuse.evaluation.dense.parts import (
    SceneParts,
    check_images,
    divide_scenes,
    protect,
    share_of,
    validation_split,
)
from tilefuse.evaluation.dense.pyramid import is_plain, nominal_stride
from tilefuse.evaluation.dense.task import Task
from tilefuse.evaluation.drawing import save_curve
from tilefuse.evaluation.encoding import Input, feature_width, taking
from tilefuse.evaluation.options import Options
from tilefuse.evaluation.sources import Source, open_encoders
from tilefuse.evaluation.splits import random_rows
from tilefuse.evaluation.tuning import DEFAULT_RATE, seeded
from tilefuse.utils.extras import train_extra

_USUAL_SIDE, _LONGEST_SIDE = 512, 2048
_USUAL_PATCHES = 40  # along a side; attention costs their fourth power
_DRAWN = 6


def evaluate_dense(encoder: nn.Module | Source, data: Any, options: Options) -> dict[str, Any]:
    protocol, side, device, seed = options.protocol, options.image_size, options.device, options.seed
    if not isinstance(data, (str, os.PathLike)):
        raise ValueError(f"{protocol} reads a folder in VOC's or COCO's layout; got {type(data).__name__}")
    if side is not None and side > _LONGEST_SIDE:
        raise ValueError(f"{protocol} takes an image_size of up to {_LONGEST_SIDE}; got {side}")
    options.on_stage("loading the encoder")
    encoders = open_encoders(encoder, options.untrained, seed, device)
    trained = encoders["trained"]
    inputs = Input.of(trained, None if "input_size" in getattr(trained, "pretrained_cfg", {}) else side)
    feature_width(trained, inputs.size, device)
    blocks = {name: find_blocks(model, inputs.size) for name, model in encoders.items()}
    frozen = first_blocks(blocks["trained"], options.freeze)

    options.on_stage("reading the annotations")
    masks = protocol == "segmentation"
    scenes = open_scenes(data, masks=masks, with_test=not options.validation)
    for path in filter(None, (options.predictions, options.curve)):
        protect(scenes, path)
    parts = divide_scenes(scenes, masks, options.validation, seed)
    shares = [share_of(parts.train, share, seed) for share in options.fractions]
    options.on_stage("reading the images")
    check_images(shares[-1] + parts.scored)
    canvas = _canvas(parts.train, blocks["trained"], inputs, side)

    points = results.new_points(options.fractions)
    drawn = [parts.scored[row] for row in random_rows(len(parts.scored), _DRAWN, seed)]
    found = {}
    for name, model in encoders.items():
        for point, labelled in zip(points, shares, strict=True):
            fitting = Fitting(
                _task(masks),
                model,
                blocks[name],
                options.freeze if name == "trained" else 0,
                canvas,
                scenes.classes,
                device,
                seed,
                options.epochs,
                _prefixed(options.on_stage, f"{name} encoder, {len(labelled)} images: "),
            )
            task, held, score = _score(fitting, labelled, parts.scored)
            results.record(point, name, score)
            sizes = {"labelled": len(labelled), "validation": held, "scored": len(parts.scored)}
            point["sizes"] = {"train": len(parts.train), **sizes}
        if options.predictions is not None:
            found[name] = [own for _, own in fitting.predict(task, drawn)]

    result = results.summary(options, points, len(scenes.classes), parts.scored_on)
    result |= {"freeze": options.freeze, "layout": scenes.layout}
    result |= {"image_size": canvas.side, "skipped": scenes.skipped}
    result["notes"] = _notes(scenes, parts, shares[-1], points)
    result["notes"] += results.freezing_note(frozen, "untrained" in encoders)
    if options.curve is not None:
        save_curve(result, options.curve)
    if options.predictions is not None:
        with train_extra():
            from tilefuse.pictures.predictions import predictions_figure

        predictions_figure(drawn, found, scenes.classes).savefig(options.predictions, dpi=150)
    return result


def _prefixed(on_stage: Callable[[str], object], prefix: str) -> Callable[[str], object]:
    return lambda step: on_stage(prefix + step)


def _task(masks: bool) -> type[Task]:
    """Each imports its own library of metrics."""
    if masks:
        with train_extra():
            from tilefuse.evaluation.dense.segmentation import Segmentation

        return Segmentation
    with train_extra():
        from tilefuse.evaluation.dense.detection import Detection

    return Detection


def _canvas(scenes: list[Scene], blocks: list[Block], inputs: Input, side: int | None) -> Canvas:
    stride = nominal_stride(blocks[-1])
    if side is None:
        side = min(statistics.median_high(max(scene.size) for scene in scenes), _USUAL_SIDE)
        side = min(side, _USUAL_PATCHES * stride) if is_plain(blocks) else side
    multiple = math.lcm(MULTIPLE, 2 * stride if is_plain(blocks) else stride)
    return Canvas(Canvas.size_for(scenes, side, multiple), side, inputs.mean, inputs.std)


def _score(fitting: Fitting, labelled: list[Scene], scored: list[Scene]) -> tuple[Task, int, dict[str, Any]]:
    """Chooses the rate within the labelled scenes, learns from all of them, and only then meets `scored`."""
    _check_size(fitting)
    fit, held = validation_split(labelled, fitting.seed)
    rate = fitting.choose(fit, held) if held else DEFAULT_RATE
    steps = fitting.steps(len(labelled))
    try:
        task = fitting.train(labelled, rate, steps)
        score = task.score(fitting.predict(task, scored))
    except FloatingPointError as error:
        raise ValueError(f"training diverged at the learning rate {rate:g}: {error}") from error
    return task, len(held), score | {"settings": {"learning_rate": rate, "steps": steps}}


@torch.no_grad()
def _check_size(fitting: Fitting) -> None:
    size = fitting.canvas.size
    with taking(f"images of {size_text(size)} pixels"), seeded(fitting.seed, fitting.device):
        fitting.build().eval().pyramid(torch.zeros(1, 3, *size, device=fitting.device))


def _notes(
    scenes: Scenes, parts: SceneParts, labelled: list[Scene], points: list[results.Point]
) -> list[str]:
    if parts.scored_on == "test":
        notes = [f"{scenes.sources[0]} gave the training images, and {scenes.sources[1]} the scored ones."]
    else:
        reason = results.reason_to_hold_out(parts.scored_on)
        notes = [
            f"{reason} a random fifth of {scenes.sources[0]} is held out and scored. "
            "Where images are frames of the same clips, that flatters the scores."
        ]
    learnt, asked = (set().union(*(scene.names for scene in part)) for part in (labelled, parts.scored))
    if unseen := sorted(asked - learnt):
        more = f" and {len(unseen) - 3} more" if len(unseen) > 3 else ""
        notes.append(f"Scored, but in no labelled image: {', '.join(map(repr, unseen[:3]))}{more}.")
    if bare := results.unvalidated(points):
        notes.append(f"At {bare}, no object is left for validation, so the rate is the default.")
    if scenes.skipped:
        notes.append(f"Annotations with no area skipped: {len(scenes.skipped)}.")
    return notes
