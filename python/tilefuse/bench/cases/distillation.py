"""What the DINO and iBOT cases share: their sizes, and the peers' formulas.

A student's logits are (V, B, K), or (N, K) for iBOT. Only the student and its prototypes get gradients.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilefuse.bench.case import Draw, Suite
from tilefuse.bench.peers import Function

VIEWS = 10
TEACHER_VIEWS = 2
PAIRS = (VIEWS - 1) * TEACHER_VIEWS
WIDTH = 256
STUDENT_TEMPERATURE = 0.1  # the defaults of ours and of lightly's
TEACHER_TEMPERATURE = 0.04
SPREAD = WIDTH**-0.5  # of a unit row's elements, and of two such rows' cosine


def logit_arguments(
    draw: Draw, student: tuple[int, ...], teacher: tuple[int, ...], count: int
) -> tuple[Tensor, ...]:
    """For `count` prototypes, and rows of these shapes."""
    logits = draw.normal(*student, count, scale=SPREAD, grad=True), draw.normal(*teacher, count, scale=SPREAD)
    return *logits, draw.normal(count, scale=SPREAD / 4)


def head_arguments(
    draw: Draw, student: tuple[int, ...], teacher: tuple[int, ...], count: int, width: int
) -> tuple[Tensor, ...]:
    """For `count` prototypes, and rows of these shapes."""
    shapes = [(student, True), (teacher, False), ((count,), True), ((count,), False)]
    rows = [draw.normal(*shape, width, scale=width**-0.5, grad=grad) for shape, grad in shapes]
    return *rows, draw.normal(count, scale=SPREAD / 4)


def from_logits(loss: Function) -> Function:
    """Turns `loss(student logits / temperature, teacher probabilities)` into one with the op's arguments."""

    def with_temperatures(student: Tensor, teacher: Tensor, center: Tensor) -> Tensor:
        targets = (teacher.float() - center).div_(TEACHER_TEMPERATURE).softmax(-1)
        return loss(student.float() / STUDENT_TEMPERATURE, targets)

    return with_temperatures


def from_features(loss: Function) -> Function:
    """As `from_logits`, for the head losses, which return the teacher's mean logits too.

    The temperatures, the centre and the mean are applied on the narrow side of the products.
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


def head_flops(suite: Suite, student_rows: int, teacher_rows: int, count: int, width: int) -> int:
    """Both sides' logits and the student's two gradients. The CPU kernel computes the logits twice."""
    passes = 1 if suite == "cuda" else 2
    return 2 * (passes * (student_rows + teacher_rows) + 2 * student_rows) * count * width
