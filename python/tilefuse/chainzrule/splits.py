"""An estimator's training and validation splits. Each is rows, targets, and maybe weights of mean 1."""

from typing import Any

import numpy as np
import torch
from sklearn.utils import check_array, check_consistent_length
from torch import Tensor

Split = tuple[Tensor, ...]
_MIN_VALIDATION_SAMPLES = 5  # a smaller validation set is too noisy for early stopping


def split(
    data: Split, validation: Split | None, fraction: float, members: int, generator: torch.Generator
) -> tuple[Split, Split | None]:
    """Holds out `fraction` of `data`, unless `validation` is given.

    An ensemble's members hold out different rows, by weights (N, M) that are 0 on the other split's.
    """
    rows, targets, *weights = data
    is_val = torch.zeros(len(rows), members, dtype=torch.bool)
    if validation is None and fraction:
        is_val = validation_masks(targets, fraction, members, generator)
        is_val &= is_val.sum(0).min() >= _MIN_VALIDATION_SAMPLES
    used = is_val.any(1)
    if members > 1:
        by_member = weights[0][:, None] if weights else torch.ones(len(rows), 1)
        data = rows, targets, by_member * ~is_val
        if used.any():
            validation = rows[used], targets[used], (by_member * is_val)[used]
    elif used.any():
        data, validation = tuple(x[~used] for x in data), tuple(x[used] for x in data)
    return _normalised(data), validation and _normalised(validation)


def validation_masks(targets: Tensor, fraction: float, count: int, generator: torch.Generator) -> Tensor:
    """(n_samples, count) stratified masks. Each class keeps a training row."""
    classes = torch.zeros(len(targets)) if targets.is_floating_point() else targets
    order = torch.randperm(len(targets), generator=generator)
    order = order[classes[order].argsort(stable=True)]
    steps = torch.arange(len(targets) + 1, dtype=torch.float64)[:, None] * fraction
    quota = (steps + torch.arange(count) / count).floor()  # shifted, so that the masks overlap least
    first_of_class = classes[order].diff(prepend=classes.new_tensor([-1])) != 0
    return ((quota.diff(dim=0) > 0) & ~first_of_class[:, None])[order.argsort()]


def weighted_rows(table: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Tensor]:
    """Returns the rows of positive weight, their targets, and their weights as fractions of the largest."""
    weights = check_array(sample_weight, dtype=np.float64, ensure_2d=False, input_name="sample_weight")
    if weights.shape != (len(table),):
        raise ValueError(f"sample_weight must have shape ({len(table)},); got {weights.shape}")
    if weights.min() < 0 or not weights.any():
        raise ValueError("sample_weight must have no negative weight, and must not be all zero")
    if not (kept := weights > 0).all():
        check_consistent_length(table, y)
        table, y = table[kept], (y if hasattr(y, "take") else np.asarray(y))[kept]
    return table, y, torch.tensor(weights[kept] / weights.max(), dtype=torch.float32)


def _normalised(split: Split) -> Split:
    return (*split[:2], *(x / x.mean().clamp(min=torch.finfo(x.dtype).tiny) for x in split[2:]))
