"""Seeded, stratified parts of a set of labels. Each part is a tensor of rows."""

from typing import NamedTuple

import torch
from torch import Tensor

FOLDS = 5
_LARGEST_FOLD = 20_000  # more validation images would cost time and change no choice


class Split(NamedTuple):
    fit: Tensor
    held: Tensor


def random_rows(count: int, most: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))[:most]


def take_fraction(labels: Tensor, fraction: float, seed: int) -> Tensor:
    """That share of each class, at least one row of it. Under one seed, a larger share holds a smaller."""
    ranks, counts = _ranks(labels, seed)
    return _rows(ranks < (fraction * counts.double() + 0.5).floor().clamp(min=1))


def hold_out(labels: Tensor, seed: int) -> Split:
    """A fifth of each class is held, and at least one row of it, unless that is its only row."""
    ranks, counts = _ranks(labels, seed)
    held = (ranks >= counts - (counts / FOLDS).round().clamp(min=1)) & (counts > 1)
    return Split(_rows(~held), _rows(held))


def folds(labels: Tensor, seed: int, enough: int) -> list[Split]:
    """The first folds of a cross-validation, until they hold `enough` rows between them.

    Every class keeps a row to fit on, so with one row a class there is no fold.
    """
    ranks, counts = _ranks(labels, seed)
    number = max(FOLDS, -(-len(labels) // _LARGEST_FOLD))
    sizes = labels.bincount()
    starts = sizes.cumsum(0) - sizes  # each class begins at another fold, so that small ones spread evenly
    fold_of = torch.where(counts > 1, (starts[labels] + ranks) % number, -1)
    splits: list[Split] = []
    for fold in fold_of[fold_of >= 0].unique():
        if sum(len(split.held) for split in splits) < enough:
            splits.append(Split(_rows(fold_of != fold), _rows(fold_of == fold)))
    return splits


def _ranks(labels: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """For each row, its place in a random order of its class, and the size of its class."""
    shuffled = random_rows(len(labels), len(labels), seed)
    order = shuffled[labels[shuffled].argsort(stable=True)]
    sizes = labels.bincount()
    ranks = torch.empty_like(order)
    ranks[order] = torch.arange(len(labels)) - (sizes.cumsum(0) - sizes)[labels[order]]
    return ranks, sizes[labels]


def _rows(mask: Tensor) -> Tensor:
    return mask.nonzero()[:, 0]
