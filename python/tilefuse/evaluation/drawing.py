"""Prepares and saves evaluation's figures. matplotlib is imported only when one is drawn."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import tilefuse
from tilefuse.data.images import random_indices
from tilefuse.evaluation.encoding import features
from tilefuse.evaluation.partition import LabelledImages, Partition
from tilefuse.evaluation.protocol import Problem
from tilefuse.evaluation.splits import take_fraction
from tilefuse.utils.extras import train_extra

_QUERIES, _NEIGHBOURS, _BANK = 10, 6, 10_000


def check_figure_path(path: str | os.PathLike[str]) -> None:
    """Called before evaluating, so that a bad path does not waste the work."""
    if Path(path).suffix.lower() not in (".png", ".jpg", ".svg", ".pdf"):
        raise ValueError(f"a picture's name must end in .png, .jpg, .svg or .pdf; got {path}")
    if Path(path).is_dir() or not os.access(Path(path).parent, os.W_OK):
        raise ValueError(f"cannot write the picture {path}: its folder must exist and be writable")


def save_curve(result: dict[str, Any], path: str | os.PathLike[str]) -> None:
    with train_extra():
        from tilefuse.pictures.curve import curve_figure, layers_figure

    (layers_figure if result["protocol"] == "layers" else curve_figure)(result).savefig(path, dpi=150)


def save_neighbours(
    encoders: dict[str, nn.Module], splits: Partition, problem: Problem, path: str | os.PathLike[str]
) -> None:
    """Draws nearest neighbours for one random query per class, so the examples are not cherry-picked."""
    with train_extra():
        from tilefuse.pictures.neighbours import neighbours_figure

    queries = splits.scored.subset(take_fraction(splits.scored.labels, 0, problem.seed))
    queries = queries.subset(random_indices(len(queries.labels), _QUERIES, problem.seed))
    bank = splits.train.subset(random_indices(len(splits.train.labels), _BANK, problem.seed))
    neighbours_by_encoder = {}
    for name, encoder in encoders.items():
        query_features, bank_features = (
            features(encoder, x.images, image_size=problem.preprocessing.size)[0] for x in (queries, bank)
        )
        nearest = tilefuse.knn(query_features, bank_features, min(_NEIGHBOURS, len(bank_features)))[1]
        pixels = _pixels(bank.subset(nearest.flatten()), problem).unflatten(0, nearest.shape)
        neighbours_by_encoder[name] = pixels, bank.labels[nearest] == queries.labels[:, None]
    names = [splits.classes[label] for label in queries.labels.tolist()]
    neighbours_figure(_pixels(queries, problem), names, neighbours_by_encoder).savefig(path, dpi=150)


def _pixels(split: LabelledImages, problem: Problem) -> Tensor:
    """The encoder's inputs without normalisation: (N, 3, S, S) from 0 to 1."""
    unnormalised = dataclasses.replace(problem.preprocessing, mean=(0, 0, 0), std=(1, 1, 1))
    batches = unnormalised.batches(split.images, 128, torch.device("cpu"))
    return torch.cat([pixels for pixels, _ in batches]).clamp(0, 1)
