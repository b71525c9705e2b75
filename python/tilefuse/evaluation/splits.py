"""Seeded, stratified splits of a label vector, as tensors of indices."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilefuse.data.images import random_indices

FOLDS = 5
_MAX_FOLD_SIZE = 20_000  # a larger validation fold would cost time without changing the choice


class Split(NamedTuple):
    train: Tensor
    val: Tensor


def take_fraction(labels: Tensor, fraction: float, seed: int) -> Tensor:
    """A `fraction` of each class, at least one sample. For one seed, the subsets are nested."""
    positions, counts = _class_positions(labels, seed)
    return _indices(positions < (fraction * counts.double() + 0.5).floor().clamp(min=1))


def hold_out(labels: Tensor, seed: int) -> Split:
    """Holds out a fifth of each class: at least one sample, unless the class has only one."""
    positions, counts = _class_positions(labels, seed)
    val = (positions >= counts - (counts / FOLDS).round().clamp(min=1)) & (counts > 1)
    return Split(_indices(~val), _indices(val))


def folds(labels: Tensor, seed: int, min_size: int) -> list[Split]:
    """The first folds of a stratified cross-validation, until they validate on `min_size` samples.

    A class's only sample is never held out, so with one sample per class there are no folds.
    """
    positions, counts = _class_positions(labels, seed)
    num_folds = max(FOLDS, -(-len(labels) // _MAX_FOLD_SIZE))
    sizes = labels.bincount()
    starts = sizes.cumsum(0) - sizes  # offsets each class's first fold, to spread small classes evenly
    fold_of = torch.where(counts > 1, (starts[labels] + positions) % num_folds, -1)
    splits: list[Split] = []
    for fold in fold_of[fold_of >= 0].unique():
        if sum(len(split.val) for split in splits) < min_size:
            splits.append(Split(_indices(fold_of != fold), _indices(fold_of == fold)))
    return splits


def _class_positions(labels: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """For each sample, its position in a shuffle of its class, and the size of that class."""
    shuffled = random_indices(len(labels), len(labels), seed)
    order = shuffled[labels[shuffled].argsort(stable=True)]
    sizes = labels.bincount()
    positions = torch.empty_like(order)
    positions[order] = torch.arange(len(labels)) - (sizes.cumsum(0) - sizes)[labels[order]]
    return positions, sizes[labels]


def _indices(mask: Tensor) -> Tensor:
    return mask.nonzero()[:, 0]
