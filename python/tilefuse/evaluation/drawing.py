"""What goes into evaluation's pictures. matplotlib is imported only to draw one."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import tilefuse
from tilefuse.evaluation.encoding import features
from tilefuse.evaluation.parts import Part, Parts
from tilefuse.evaluation.protocol import Problem
from tilefuse.evaluation.splits import random_rows, take_fraction
from tilefuse.utils.extras import train_extra

_QUERIES, _NEIGHBOURS, _BANK = 10, 6, 10_000


def check_picture(path: str | os.PathLike[str]) -> None:
    """Before the work, which a wrong name would otherwise lose."""
    if Path(path).suffix.lower() not in (".png", ".jpg", ".svg", ".pdf"):
        raise ValueError(f"a picture's name must end in .png, .jpg, .svg or .pdf; got {path}")
    if Path(path).is_dir() or not os.access(Path(path).parent, os.W_OK):
        raise ValueError(f"cannot write the picture {path}: its folder must exist and be writable")


def save_curve(result: dict[str, Any], path: str | os.PathLike[str]) -> None:
    with train_extra():
        from tilefuse.pictures.curve import curve_figure, layers_figure

    (layers_figure if result["protocol"] == "layers" else curve_figure)(result).savefig(path, dpi=150)


def save_neighbours(
    encoders: dict[str, nn.Module], parts: Parts, problem: Problem, path: str | os.PathLike[str]
) -> None:
    """The queries are random, one a class: none is picked for how well it does."""
    with train_extra():
        from tilefuse.pictures.neighbours import neighbours_figure

    queries = parts.scored.subset(take_fraction(parts.scored.labels, 0, problem.seed))
    queries = queries.subset(random_rows(len(queries.labels), _QUERIES, problem.seed))
    bank = parts.train.subset(random_rows(len(parts.train.labels), _BANK, problem.seed))
    found = {}
    for name, encoder in encoders.items():
        asked, known = (
            features(encoder, x.images, image_size=problem.input.size)[0] for x in (queries, bank)
        )
        nearest = tilefuse.knn(asked, known, min(_NEIGHBOURS, len(known)))[1]
        pixels = _pixels(bank.subset(nearest.flatten()), problem).unflatten(0, nearest.shape)
        found[name] = pixels, bank.labels[nearest] == queries.labels[:, None]
    names = [parts.classes[label] for label in queries.labels.tolist()]
    neighbours_figure(_pixels(queries, problem), names, found).savefig(path, dpi=150)


def _pixels(part: Part, problem: Problem) -> Tensor:
    """What the encoder saw, from 0 to 1."""
    plain = dataclasses.replace(problem.input, mean=(0, 0, 0), std=(1, 1, 1))
    batches = plain.batches(part.images, 128, torch.device("cpu"))
    return torch.cat([pixels for pixels, _ in batches]).clamp(0, 1)
