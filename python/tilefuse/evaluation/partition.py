"""Partitions labelled images into those to train on and those to score."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tilefuse.data import Data, Images, ordered_batches
from tilefuse.evaluation.splits import hold_out

TEST_SEED = 0  # fixed, so that tuning under one --seed never sees the test images of another


@dataclass(frozen=True)
class LabelledImages:
    """Readable images and their labels, renumbered from 0 without gaps."""

    images: Images
    labels: Tensor

    def subset(self, rows: Tensor) -> "LabelledImages":
        return LabelledImages(self.images.subset(rows), self.labels[rows])


@dataclass(frozen=True)
class Partition:
    train: LabelledImages
    scored: LabelledImages
    classes: list[str]
    scored_on: str  # "test", "held-out" or "validation"
    unreadable: list[dict[str, str]]


def require_labels(images: Images, split_name: str) -> Tensor:
    if (labels := images.labels) is None:
        raise ValueError(
            f"the {split_name} images have no labels; evaluation needs them, such as a subfolder a class"
        )
    return labels


def partition(data: Data, validation: bool, seed: int) -> Partition:
    """Scores the test split, or a fifth of the training images if there is none.

    With `validation`, it scores a fifth of what remains for training, and never reads the test split.
    """
    train, unreadable = _readable(data.train, "training")
    present, labels = train.labels.unique(return_inverse=True)
    classes = [_class_name(data.train, label) for label in present.tolist()]
    if len(classes) < 2:
        raise ValueError(f"evaluation needs two classes or more; every training image is of {classes[0]!r}")
    train = LabelledImages(train.images, labels)

    if data.test is None:
        train, held_out = _split(train, TEST_SEED)
    if validation:
        return Partition(*_split(train, seed), classes, "validation", unreadable)
    if data.test is None:
        return Partition(train, held_out, classes, "held-out", unreadable)
    test, test_unreadable = _readable(data.test, "test")
    return Partition(
        train, _match_classes(test, data.train, present), classes, "test", unreadable + test_unreadable
    )


def _readable(images: Images, split_name: str) -> tuple[LabelledImages, list[dict[str, str]]]:
    """Drops unreadable images up front, so that they shift no split and take no class's only label."""
    read = torch.zeros(len(images), dtype=torch.bool)
    for _, _, indices in ordered_batches(images, 256, side=8):
        read[indices] = True
    if not read.any():
        raise ValueError(f"none of the {len(images)} {split_name} images can be read")
    names = [images.name(row) for row in (~read).nonzero()[:, 0].tolist()]
    unreadable = [{"part": split_name, "name": name, "reason": images.unreadable[name]} for name in names]
    return LabelledImages(images.subset(read), require_labels(images, split_name)[read]), unreadable


def _split(data: LabelledImages, seed: int) -> tuple[LabelledImages, LabelledImages]:
    train, held_out = hold_out(data.labels, seed)
    if not len(held_out):
        raise ValueError("no image can be held out for scoring: each class has only one to learn from")
    return data.subset(train), data.subset(held_out)


def _match_classes(test: LabelledImages, train: Images, present: Tensor) -> LabelledImages:
    """Maps the test labels to the training class ids, by name if both splits have class names."""
    named = train.classes is not None and test.images.classes is not None
    class_ids = {
        _class_name(train, label) if named else label: class_id
        for class_id, label in enumerate(present.tolist())
    }
    test_labels, inverse = test.labels.unique(return_inverse=True)
    keys = [_class_name(test.images, label) if named else label for label in test_labels.tolist()]
    if missing := [key for key in keys if key not in class_ids]:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ValueError(f"no training image is of the test class {missing[0]!r}{others}")
    return LabelledImages(test.images, torch.tensor([class_ids[key] for key in keys])[inverse])


def _class_name(images: Images, label: int) -> str:
    return images.classes[label] if images.classes and 0 <= label < len(images.classes) else str(label)
