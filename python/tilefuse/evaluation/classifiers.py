"""Runs a classification protocol on the trained and untrained encoders, at each label fraction."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from tilefuse.data import Data, open_data
from tilefuse.encoders.inference import Preprocessing
from tilefuse.evaluation import results
from tilefuse.evaluation.blocks import Block, find_blocks, first_blocks
from tilefuse.evaluation.drawing import save_curve, save_neighbours
from tilefuse.evaluation.encoding import calibrate, feature_width
from tilefuse.evaluation.finetune import Finetune
from tilefuse.evaluation.knn import Knn
from tilefuse.evaluation.layers import block_probes, pooled_width
from tilefuse.evaluation.linear import Linear
from tilefuse.evaluation.options import Options
from tilefuse.evaluation.partition import Partition, partition, require_labels
from tilefuse.evaluation.protocol import TOP_K, Problem, Protocol
from tilefuse.evaluation.saved_classifier import save_classifier
from tilefuse.evaluation.sources import PathLike, open_encoders
from tilefuse.evaluation.splits import Split, folds, take_fraction

PROTOCOLS: dict[str, type[Protocol]] = {"knn": Knn, "linear": Linear, "finetune": Finetune, "layers": Linear}


def evaluate_classifier(encoder: nn.Module | PathLike, data: Any, options: Options) -> dict[str, Any]:
    protocol, device, seed = options.protocol, options.device, options.seed
    data = _open(data, options.test, options.validation)

    options.on_stage("loading the encoder")
    encoders = open_encoders(encoder, options.untrained, seed, device, options.image_size)
    trained = encoders["trained"]
    preprocessing = Preprocessing.from_encoder(trained, options.image_size)
    width = feature_width(trained, preprocessing.size, device)
    frozen = first_blocks(find_blocks(trained, preprocessing.size), options.freeze) if options.freeze else []
    probed = _blocks_to_probe(encoders, preprocessing.size) if protocol == "layers" else {}
    width = max(map(pooled_width, probed["trained"])) if probed else width
    classes = len(require_labels(data.train, "training").unique())
    PROTOCOLS[protocol].check_size(round(options.fractions[-1] * len(data.train)), width, classes, device)

    options.on_stage("reading the images")
    splits = partition(data, options.validation, seed)
    if "untrained" in encoders:
        batch = preprocessing.calibration_batch(splits.train.images, seed, device)
        calibrate(encoders["untrained"], (batch,))

    # The subsets are nested, so only the largest one needs encoding.
    subsets = [take_fraction(splits.train.labels, fraction, seed) for fraction in options.fractions]
    labelled, scored = splits.train.subset(subsets[-1]), splits.scored
    problem = Problem(
        labelled.images,
        labelled.labels,
        len(splits.classes),
        scored.images,
        preprocessing,
        device,
        seed,
        options.epochs,
    )
    points = results.new_points(options.fractions)
    for name, model in encoders.items():
        options.on_stage(f"{name} encoder: features")
        encoder_problem = dataclasses.replace(problem, frozen=[] if name == "untrained" else frozen)
        classifiers: Iterable[tuple[dict[str, Any], Protocol]]
        classifiers = (
            block_probes(model, probed[name], encoder_problem)
            if probed
            else [({}, PROTOCOLS[protocol](model, encoder_problem))]
        )
        for block, classifier in classifiers:
            stage = f"block {block['block']} of {len(probed[name])}" if block else protocol
            for point, rows in zip(points, subsets, strict=True):
                options.on_stage(f"{name} encoder: {stage} with {len(rows)} labels")
                sizes, score = _score(classifier, torch.searchsorted(subsets[-1], rows), scored.labels)
                _record(point, block, name, score)
                point["sizes"] = {"train": len(splits.train.labels), **sizes, "scored": len(scored.labels)}
            if options.out is not None and name == "trained":  # the last fit had the most labels
                assert isinstance(classifier, Finetune)
                save_classifier(classifier.fitted, preprocessing, splits.classes, options.out)

    result = results.summary(options, points, len(splits.classes), splits.scored_on)
    result["unreadable"] = splits.unreadable
    result["notes"] = _notes(splits, points) + results.freezing_note(frozen, "untrained" in encoders)
    if protocol == "finetune":
        result["freeze"] = options.freeze
    if options.curve is not None:
        save_curve(result, options.curve)
    if options.neighbours is not None:
        options.on_stage("finding neighbours")
        save_neighbours(encoders, splits, problem, options.neighbours)
    return result


def _blocks_to_probe(encoders: dict[str, nn.Module], size: int) -> dict[str, list[Block]]:
    blocks = {name: find_blocks(model, size) for name, model in encoders.items()}
    if any(len(x) != len(blocks["trained"]) for x in blocks.values()):
        raise ValueError(
            f"the untrained module must have {len(blocks['trained'])} blocks, as the encoder has"
        )
    return blocks


def _open(source: Any, test: Any, validation: bool) -> Data:
    data = open_data(source)
    if test is not None and validation:
        data = Data(data.train, data.train.subset([]))  # marks that a test split exists, without opening it
    elif test is not None:
        given = open_data(test)
        data = Data(data.train, given.train if given.test is None else given.test)
    require_labels(data.train, "training")
    if data.test is not None and not validation:
        require_labels(data.test, "test")
    return data


def _score(classifier: Protocol, rows: Tensor, test_labels: Tensor) -> tuple[dict[str, int], dict[str, Any]]:
    """Tunes by cross-validation on `rows`, refits on all of them, and only then scores on `test_labels`."""
    problem = classifier.problem
    splits = [
        Split(rows[a], rows[b])
        for a, b in folds(problem.labels[rows], problem.seed, classifier.min_validation_size)
    ]
    hyperparameters = classifier.tune(splits) if splits else dict(classifier.default)
    correct = classifier.predict(rows, hyperparameters) == test_labels[:, None]
    top1, top5 = (100 * int(hits.sum()) / len(test_labels) for hits in (correct[:, 0], correct))
    sizes = {"labelled": len(rows), "validation": sum(len(split.val) for split in splits)}
    return sizes, {
        "top1": top1,
        "top5": top5 if problem.classes > TOP_K else None,
        "settings": hyperparameters,
    }


def _record(point: results.Point, block: dict[str, Any], encoder: str, scores: dict[str, Any]) -> None:
    """The point's top-level scores are the last block's: picking the best block would tune on test."""
    results.record(point, encoder, scores)
    if block:
        layers = point.setdefault("layers", [])
        if len(layers) < block["block"]:
            layers.append(block | {"untrained": None})
        results.record(layers[block["block"] - 1], encoder, scores)


def _notes(splits: Partition, points: list[results.Point]) -> list[str]:
    notes = []
    if splits.scored_on != "test":
        notes.append(
            f"{results.reason_to_hold_out(splits.scored_on)} a fifth of each class's training images is held "
            "out and scored. Pretraining may have seen those images, without their labels."
        )
    if fractions := results.unvalidated(points):
        notes.append(
            f"With one label a class (at {fractions}) none is left for validation, "
            "so the settings are the defaults."
        )
    if splits.unreadable:
        notes.append(f"Unreadable images skipped: {len(splits.unreadable)}.")
    return notes
