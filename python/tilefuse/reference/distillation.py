"""Helpers for the references of DINO's and iBOT's losses."""

import torch
from torch import Tensor

from tilefuse.reference.precision import widen
from tilefuse.utils.sizes import larger


def cross_entropies(
    student: Tensor,
    teacher: Tensor,
    center: Tensor,
    student_temperature: float | Tensor,
    teacher_temperature: float | Tensor,
    skip_same: bool,
) -> Tensor:
    """Each sample's cross-entropies (B,), summed over pairs of student (V, B, K) and teacher views."""
    targets = ((widen(teacher) - center) / teacher_temperature).detach().softmax(-1)
    sums = []
    for index, view in enumerate(student):
        if paired := [target for other, target in enumerate(targets) if not (skip_same and other == index)]:
            sums.append(-(sum(paired) * (widen(view) / student_temperature).log_softmax(-1)).sum(-1))
    return torch.stack(sums).sum(0)


def mean_logits(logits: Tensor) -> Tensor:
    """(..., K) -> (K,), with no gradient. With no rows it is 0."""
    rows = widen(logits.detach()).flatten(0, -2)
    return rows.sum(0) / larger(rows.shape[0], 1)
