"""Sizes, inputs and peer formulas of the DINO and iBOT losses.

A student's logits are (V, B, K), or (N, K) for iBOT. Only the student and its prototypes get gradients.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tilefuse.opinfo.core import Function, RandomInputs, Suite

VIEWS = 10
TEACHER_VIEWS = 2
PAIRS = (VIEWS - 1) * TEACHER_VIEWS
WIDTH = 256
STUDENT_TEMPERATURE = 0.1  # our defaults, and lightly's
TEACHER_TEMPERATURE = 0.04
STD = WIDTH**-0.5  # of a unit vector's elements, and of the cosine between two unit vectors


def logit_arguments(
    inputs: RandomInputs, student: tuple[int, ...], teacher: tuple[int, ...], prototypes: int
) -> tuple[Tensor, ...]:
    """Student logits (*student, K), teacher logits (*teacher, K) and the centre (K,)."""
    logits = (
        inputs.normal(*student, prototypes, scale=STD, grad=True),
        inputs.normal(*teacher, prototypes, scale=STD),
    )
    return *logits, inputs.normal(prototypes, scale=STD / 4)


def head_arguments(
    inputs: RandomInputs, student: tuple[int, ...], teacher: tuple[int, ...], prototypes: int, width: int
) -> tuple[Tensor, ...]:
    """Features (*student, D) and (*teacher, D), two (K, D) weights and the centre (K,)."""
    shapes = [(student, True), (teacher, False), ((prototypes,), True), ((prototypes,), False)]
    rows = [inputs.normal(*shape, width, scale=width**-0.5, grad=grad) for shape, grad in shapes]
    return *rows, inputs.normal(prototypes, scale=STD / 4)


def from_logits(loss: Function) -> Function:
    """Turns `loss(student logits / temperature, teacher probabilities)` into one with the op's arguments."""

    def with_temperatures(student: Tensor, teacher: Tensor, center: Tensor) -> Tensor:
        targets = (teacher.float() - center).div_(TEACHER_TEMPERATURE).softmax(-1)
        return loss(student.float() / STUDENT_TEMPERATURE, targets)

    return with_temperatures


def from_features(loss: Function) -> Function:
    """As `from_logits`, for the head losses, which return the teacher's mean logits too.

    The temperatures, the centre and the mean are applied to the features, which are smaller than the logits.
    """

    def with_head(
        student: Tensor, teacher: Tensor, student_weight: Tensor, teacher_weight: Tensor, center: Tensor
    ) -> tuple[Tensor, Tensor]:
        teacher_logits = F.linear(
            teacher / TEACHER_TEMPERATURE, teacher_weight, center / -TEACHER_TEMPERATURE
        )
        logits = F.linear(student / STUDENT_TEMPERATURE, student_weight)
        mean = teacher_weight @ teacher.flatten(0, -2).mean(0)
        return loss(logits.float(), teacher_logits.softmax(-1, dtype=torch.float32)), mean.float()

    return with_head


def head_flops(suite: Suite, student_rows: int, teacher_rows: int, prototypes: int, width: int) -> int:
    """Both networks' logits and the student's two gradients. The CPU kernel computes the logits twice."""
    passes = 1 if suite == "cuda" else 2
    return 2 * (passes * (student_rows + teacher_rows) + 2 * student_rows) * prototypes * width


def random_cosines(*shape: int) -> Tensor:
    """Logits on the scale that normalised features and prototypes give."""
    return torch.empty(shape).normal_(std=0.2)


def center_and_temperatures(prototypes: int) -> dict[str, Tensor]:
    return {
        "center": random_cosines(prototypes) / 2,
        "student_temperature": torch.tensor(0.1),
        "teacher_temperature": torch.tensor(0.07),
    }


def random_prototypes(prototypes: int, width: int, teacher_width: int) -> dict[str, Tensor]:
    return {
        "student_weight": random_cosines(prototypes, width) / math.sqrt(width or 1),
        "teacher_weight": random_cosines(prototypes, teacher_width) / math.sqrt(teacher_width or 1),
    }


def random_patch_mask(masked: int) -> Tensor:
    """A (3, L) boolean mask of three images, with `masked` patches set in total."""
    return (torch.randperm(3 * (masked + 2)) < masked).view(3, -1)
