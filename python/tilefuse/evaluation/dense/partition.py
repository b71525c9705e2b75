"""Partitions annotated images into those to train on and those to score."""

import os
from dataclasses import dataclass

import torch
from torch import Tensor

from tilefuse.data.annotations import AnnotatedDataset, AnnotatedImage
from tilefuse.data.images import random_indices
from tilefuse.evaluation.dense.letterbox import read_ahead
from tilefuse.evaluation.partition import TEST_SEED
from tilefuse.evaluation.splits import hold_out, take_fraction

_MAX_VALIDATION_SIZE = 500  # a larger validation set would cost time without changing the choice


@dataclass(frozen=True)
class DensePartition:
    train: list[AnnotatedImage]
    scored: list[AnnotatedImage]
    scored_on: str  # "test", "held-out" or "validation"


def partition_dataset(dataset: AnnotatedDataset, masks: bool, validation: bool, seed: int) -> DensePartition:
    """Scores the test split, or a fifth of the training images if there is none or with `validation`."""
    train, scored, scored_on = dataset.train, dataset.test, "test"
    if scored is None:
        (train, scored), scored_on = _split(train, TEST_SEED), "held-out"
    if validation:
        (train, scored), scored_on = _split(train, seed), "validation"
    if not scored:
        raise ValueError("no image can be held out for scoring: there is only one to learn from")
    for name, split in {"training": train, scored_on: scored}.items():
        if not any(sample.scored_classes for sample in split):
            void = "; 255 is void, so save an object's pixels as 1" if dataset.layout == "voc" else ""
            cause = (
                f"their masks hold only background and void{void}"
                if masks
                else "crowds and difficult ones aside"
            )
            raise ValueError(f"the {len(split)} {name} images show no object: {cause}")
    return DensePartition(train, scored, scored_on)


def sample_fraction(samples: list[AnnotatedImage], fraction: float, seed: int) -> list[AnnotatedImage]:
    """A random `fraction` of the samples, at least one. For one seed, the subsets are nested."""
    return _take(samples, take_fraction(_one_class(samples), fraction, seed))


def validation_split(
    samples: list[AnnotatedImage], seed: int
) -> tuple[list[AnnotatedImage], list[AnnotatedImage]]:
    """Holds out a fifth for validation, or nothing if that fifth has no object to score."""
    train, val = _split(samples, seed)
    val = _take(val, random_indices(len(val), _MAX_VALIDATION_SIZE, seed))
    return (train, val) if any(sample.scored_classes for sample in val) else (samples, [])


def check_images(samples: list[AnnotatedImage]) -> None:
    """Decodes every image up front, so that a damaged one cannot stop training halfway."""
    for _ in read_ahead(lambda sample: sample.load_image((1, 1)).size, samples, 64):
        pass


def check_not_in_dataset(dataset: AnnotatedDataset, path: str | os.PathLike[str]) -> None:
    """Raises ValueError if writing to `path` would overwrite an image or a mask."""
    if os.path.exists(path):
        for sample in (*dataset.train, *(dataset.test or ())):
            if any(file and os.path.samefile(file, path) for file in (sample.image, sample.mask_file)):
                raise ValueError(f"the picture {path} would overwrite a file of the data")


def _split(samples: list[AnnotatedImage], seed: int) -> tuple[list[AnnotatedImage], list[AnnotatedImage]]:
    train, val = hold_out(_one_class(samples), seed)
    return _take(samples, train), _take(samples, val)


def _one_class(samples: list[AnnotatedImage]) -> Tensor:
    return torch.zeros(len(samples), dtype=torch.int64)


def _take(samples: list[AnnotatedImage], indices: Tensor) -> list[AnnotatedImage]:
    return [samples[index] for index in indices.tolist()]
