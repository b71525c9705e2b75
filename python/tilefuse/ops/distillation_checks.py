"""Argument checks common to DINO's and iBOT's losses."""

from functools import lru_cache

import torch
from torch import Tensor

from tilefuse import backends
from tilefuse.ops import checks
from tilefuse.ops.library import detached


def temperatures(student: float | Tensor, teacher: float | Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """Both temperatures as checked scalar tensors."""
    if backends.can_skip_dispatcher() and type(student) is float and type(teacher) is float:
        return _cached_temperatures(student, teacher, like.dtype)
    return _checked_temperatures(student, teacher, like)


@lru_cache(maxsize=32)  # checking them takes as long as a small call's kernel
def _cached_temperatures(student: float, teacher: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return _checked_temperatures(student, teacher, torch.empty((), dtype=dtype, device="cpu"))


def _checked_temperatures(
    student: float | Tensor, teacher: float | Tensor, like: Tensor
) -> tuple[Tensor, Tensor]:
    if isinstance(student, Tensor) and student.requires_grad:
        raise ValueError("student_temperature gets no gradient. To learn it, divide the student by it first")
    return (
        checks.temperature(student, like, "student_temperature"),
        detached(checks.temperature(teacher, like, "teacher_temperature")),
    )


def check_views(student: Tensor, teacher: Tensor) -> None:
    views = student.shape[0], teacher.shape[0]
    if views[0] * views[1] < 2:
        raise ValueError(
            f"student has {views[0]} and teacher {views[1]} views: there is no pair of different views"
        )


def check_mask(arguments: checks.Arguments, mask: Tensor | None) -> None:
    """Checks that `mask` (B, ...) is true at as many patches as the other arguments have rows, N."""
    if mask is None:
        return
    arguments.tensor("mask", mask, "B", *getattr(mask, "shape", ())[1:] or ["L"])
    checks.zeros_and_ones("mask", mask)
    message = "mask must mark as many patches as student has rows: pass the masked patches only"
    checks.require(mask.count_nonzero() == arguments.sizes["N"], ValueError, message)
