"""Runs a task on the trained and untrained encoders, at each label fraction."""

import importlib
import math
import os
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tilefuse.data.annotations import AnnotatedDataset, AnnotatedImage, size_text
from tilefuse.data.images import random_indices
from tilefuse.data.layouts import open_annotated_dataset
from tilefuse.encoders.inference import Preprocessing, explain_input_errors
from tilefuse.evaluation import results
from tilefuse.evaluation.blocks import Block, find_blocks, first_blocks
from tilefuse.evaluation.dense.fitting import DenseTrainer
from tilefuse.evaluation.dense.letterbox import MULTIPLE, Letterbox
from tilefuse.evaluation.dense.partition import (
    DensePartition,
    check_images,
    check_not_in_dataset,
    partition_dataset,
    sample_fraction,
    validation_split,
)
from tilefuse.evaluation.dense.pyramid import is_single_scale, nominal_stride
from tilefuse.evaluation.dense.task import Task
from tilefuse.evaluation.drawing import save_curve
from tilefuse.evaluation.encoding import feature_width
from tilefuse.evaluation.options import Options
from tilefuse.evaluation.sources import PathLike, open_encoders
from tilefuse.evaluation.tuning import DEFAULT_LEARNING_RATE, seeded
from tilefuse.utils.extras import train_extra

_MAX_DEFAULT_SIDE, _MAX_SIDE = 512, 2048
_MAX_DEFAULT_PATCHES = 40  # per side, for a ViT: attention costs the fourth power of this
_IMAGES_IN_FIGURE = 6
_TASKS = {
    "segmentation": "Segmentation",
    "detection": "Detection",
    "instances": "InstanceSegmentation",
    "multilabel": "MultiLabel",
}


def evaluate_dense(encoder: nn.Module | PathLike, data: Any, options: Options) -> dict[str, Any]:
    protocol, side, device, seed = options.protocol, options.image_size, options.device, options.seed
    if not isinstance(data, (str, os.PathLike)):
        raise ValueError(f"{protocol} reads a folder in VOC's or COCO's layout; got {type(data).__name__}")
    if side is not None and side > _MAX_SIDE:
        raise ValueError(f"{protocol} takes an image_size of up to {_MAX_SIDE}; got {side}")
    options.on_stage("loading the encoder")
    encoders = open_encoders(encoder, options.untrained, seed, device)
    trained = encoders["trained"]
    preprocessing = Preprocessing.from_encoder(
        trained, None if "input_size" in getattr(trained, "pretrained_cfg", {}) else side
    )
    feature_width(trained, preprocessing.size, device)
    blocks = {name: find_blocks(model, preprocessing.size) for name, model in encoders.items()}
    frozen = first_blocks(blocks["trained"], options.freeze)

    options.on_stage("reading the annotations")
    masks = protocol == "segmentation"
    kinds = {"masks": masks, "instances": protocol == "instances", "labels": protocol == "multilabel"}
    dataset = open_annotated_dataset(data, with_test=not options.validation, **kinds)
    for path in filter(None, (options.predictions, options.curve)):
        check_not_in_dataset(dataset, path)
    splits = partition_dataset(dataset, masks, options.validation, seed)
    subsets = [sample_fraction(splits.train, fraction, seed) for fraction in options.fractions]
    options.on_stage("reading the images")
    check_images(subsets[-1] + splits.scored)
    letterbox = _choose_letterbox(splits.train, blocks["trained"], preprocessing, side)

    points = results.new_points(options.fractions)
    drawn = [splits.scored[index] for index in random_indices(len(splits.scored), _IMAGES_IN_FIGURE, seed)]
    predictions = {}
    for name, model in encoders.items():
        for point, labelled in zip(points, subsets, strict=True):
            trainer = DenseTrainer(
                _task(protocol),
                model,
                blocks[name],
                0 if name == "untrained" else options.freeze,
                letterbox,
                dataset.classes,
                device,
                seed,
                options.epochs,
                _prefixed(options.on_stage, f"{name} encoder, {len(labelled)} images: "),
            )
            task, val_size, score = _score(trainer, labelled, splits.scored)
            results.record(point, name, score)
            sizes = {"labelled": len(labelled), "validation": val_size, "scored": len(splits.scored)}
            point["sizes"] = {"train": len(splits.train), **sizes}
        if options.predictions is not None:
            predictions[name] = [prediction for _, prediction in trainer.predict(task, drawn)]

    result = results.summary(options, points, len(dataset.classes), splits.scored_on)
    result |= {"freeze": options.freeze, "layout": dataset.layout}
    result |= {"image_size": letterbox.side, "skipped": dataset.skipped}
    result["notes"] = _notes(dataset, splits, subsets[-1], points)
    result["notes"] += results.freezing_note(frozen, "untrained" in encoders)
    if options.curve is not None:
        save_curve(result, options.curve)
    if options.predictions is not None:
        with train_extra():
            from tilefuse.pictures.predictions import predictions_figure

        predictions_figure(drawn, predictions, dataset.classes).savefig(options.predictions, dpi=150)
    return result


def _prefixed(on_stage: Callable[[str], object], prefix: str) -> Callable[[str], object]:
    return lambda step: on_stage(prefix + step)


def _task(protocol: str) -> type[Task]:
    """Imported lazily, as each task needs its own metrics library."""
    with train_extra():
        return getattr(importlib.import_module(f"{__package__}.{protocol}"), _TASKS[protocol])


def _choose_letterbox(
    samples: list[AnnotatedImage], blocks: list[Block], preprocessing: Preprocessing, side: int | None
) -> Letterbox:
    stride = nominal_stride(blocks[-1])
    if side is None:
        side = min(statistics.median_high(max(sample.size) for sample in samples), _MAX_DEFAULT_SIDE)
        side = min(side, _MAX_DEFAULT_PATCHES * stride) if is_single_scale(blocks) else side
    multiple = math.lcm(MULTIPLE, 2 * stride if is_single_scale(blocks) else stride)
    return Letterbox(Letterbox.size_for(samples, side, multiple), side, preprocessing.mean, preprocessing.std)


def _score(
    trainer: DenseTrainer, labelled: list[AnnotatedImage], scored: list[AnnotatedImage]
) -> tuple[Task, int, dict[str, Any]]:
    """Tunes the learning rate within `labelled`, trains on all of it, and only then scores `scored`."""
    _check_size(trainer)
    train_samples, val_samples = validation_split(labelled, trainer.seed)
    rate = trainer.tune(train_samples, val_samples) if val_samples else DEFAULT_LEARNING_RATE
    steps = trainer.steps(len(labelled))
    try:
        task = trainer.train(labelled, rate, steps)
        score = task.score(trainer.predict(task, scored))
    except FloatingPointError as error:
        raise ValueError(f"training diverged at the learning rate {rate:g}: {error}") from error
    return task, len(val_samples), score | {"settings": {"learning_rate": rate, "steps": steps}}


@torch.no_grad()
def _check_size(trainer: DenseTrainer) -> None:
    size = trainer.letterbox.size
    with explain_input_errors(f"images of {size_text(size)} pixels"), seeded(trainer.seed, trainer.device):
        trainer.build().eval().calibration_module()(torch.zeros(1, 3, *size, device=trainer.device))


def _notes(
    dataset: AnnotatedDataset,
    splits: DensePartition,
    labelled: list[AnnotatedImage],
    points: list[results.Point],
) -> list[str]:
    if splits.scored_on == "test":
        notes = [f"{dataset.sources[0]} gave the training images, and {dataset.sources[1]} the scored ones."]
    else:
        reason = results.reason_to_hold_out(splits.scored_on)
        notes = [
            f"{reason} a random fifth of {dataset.sources[0]} is held out and scored. "
            "Where images are frames of the same clips, that flatters the scores."
        ]
    train_classes, scored_classes = (
        set().union(*(sample.scored_classes for sample in split)) for split in (labelled, splits.scored)
    )
    if unseen := sorted(scored_classes - train_classes):
        more = f" and {len(unseen) - 3} more" if len(unseen) > 3 else ""
        notes.append(f"Scored, but in no labelled image: {', '.join(map(repr, unseen[:3]))}{more}.")
    if fractions := results.unvalidated(points):
        notes.append(f"At {fractions}, no object is left for validation, so the rate is the default.")
    if dataset.skipped:
        notes.append(f"Annotations with no area skipped: {len(dataset.skipped)}.")
    return notes
