from typing import Any

import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks, distillation_checks
from tilefuse.ops.library import Kernel, detached
from tilefuse.reference.dino_loss import mean_over_pairs, pair_count


def dino_loss(
    student: Tensor,
    teacher: Tensor,
    center: Tensor,
    *,
    student_temperature: float | Tensor = 0.1,
    teacher_temperature: float | Tensor = 0.04,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """DINO's self-distillation loss, without storing a softmax.

    For each pair of a student view v and a different teacher view g, the loss is

        targets = ((teacher[g] - center) / teacher_temperature).softmax(-1)
        F.cross_entropy(student[v] / student_temperature, targets)

    The result is the mean over those V * G - min(V, G) pairs. Only `student` gets a gradient. The three
    tensors may differ in dtype. Two numbers per row are saved for the backward pass, which reads `teacher`
    and `center` again: update them afterwards, or out of place.

    Paper: Caron et al., 2021, "Emerging Properties in Self-Supervised Vision Transformers".

    Args:
        student: (V, B, K) logits. View i of the student and of the teacher is the same crop.
        teacher: (G, B, K) logits.
        center: (K,), subtracted from the teacher's logits.
        student_temperature: a number from 1e-30 to 1e30, or a positive, finite tensor of one element. A
            tensor that requires a gradient is refused: to learn it, divide `student` by it first.
        teacher_temperature: likewise, but a gradient is ignored.
        group: a process group. Batch sizes may differ between ranks. Each rank's loss is
            weighted so that the mean over the ranks, which DDP takes, is the global batch's loss.

    Returns:
        The loss, in float32 (float64 for float64 inputs).

    Raises:
        ValueError: if there is no pair of different views, as with one view on each side.

    Example:
        >>> import torch, tilefuse
        >>> student = torch.zeros(6, 4, 100, requires_grad=True)  # 6 views of 4 images
        >>> teacher = torch.randn(2, 4, 100)
        >>> loss = tilefuse.dino_loss(student, teacher, torch.zeros(100))
        >>> round(loss.item(), 3)  # a uniform student costs log(100)
        4.605
    """
    arguments = checks.Arguments()
    arguments.floats("student", student, "V", "B", "K")
    arguments.floats("teacher", teacher, "G", "B", "K")
    arguments.floats("center", center, "K")
    distillation_checks.check_views(student, teacher)
    temperatures = distillation_checks.temperatures(student_temperature, teacher_temperature, student)

    backend = backends.choose("dino_loss", student, teacher, center)
    if backend == "reference":
        return reference.dino_loss(
            student,
            teacher,
            center,
            student_temperature=temperatures[0],
            teacher_temperature=temperatures[1],
            group=group,
        )
    views, batch, _ = student.shape
    divisor = batch * pair_count(views, teacher.shape[0]) if group is None else None
    loss, _ = from_logits(student, detached(teacher), detached(center), *temperatures, True, divisor, backend)
    return loss if group is None else mean_over_pairs(loss, views, teacher.shape[0], group)


class _DinoLoss(torch.autograd.Function):
    """Each sample's cross-entropies, summed over pairs of views. `ibot_loss` is the case of one view.

    student (V, B, K), teacher (G, B, K) and center (K,) may differ in dtype. With `skip_same`, the teacher's
    view i is not paired with the student's view i. A student view with no pair is not read, and its gradient
    is 0. `sums` is (B,), or with a `divisor` the scalar `sums.sum() / divisor`, which saves a small call two
    operators in each pass.
    """

    @staticmethod
    def forward(
        ctx: Any,
        student: Tensor,
        teacher: Tensor,
        center: Tensor,
        student_temperature: Tensor,
        teacher_temperature: Tensor,
        skip_same: bool,
        divisor: int | None,
        backend: str,
    ) -> Any:
        inputs = student, teacher, center, student_temperature, teacher_temperature
        sums, statistics = from_logits.run(*inputs, skip_same, divisor, backend)
        ctx.save_for_backward(*inputs, statistics)
        ctx.options, ctx.backend = (skip_same, divisor), backend
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)
        return sums, statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Any:
        if grad is None:
            return (None,) * 8
        grad_student = _backward(grad, *ctx.saved_tensors, *ctx.options, ctx.backend)
        return grad_student, *(None,) * 7


def _fake(student: Tensor, teacher: Tensor, *rest: Any) -> Any:
    (views, batch, _), divisor = student.shape, rest[-2]
    # Two softmax statistics per row, the student's rows first. Each back end defines them.
    statistics = student.new_empty(2, views + teacher.shape[0], batch, dtype=torch.float32)
    return statistics.new_empty((batch,) if divisor is None else ()), statistics


_INPUTS = (
    "Tensor student, Tensor teacher, Tensor center, Tensor student_temperature, Tensor teacher_temperature"
)
from_logits = Kernel(
    f"distill({_INPUTS}, bool skip_same, SymInt? divisor, str backend) -> (Tensor, Tensor)",
    "dino_loss.forward",
    _fake,
    _DinoLoss.apply,
)
_backward = Kernel(
    f"distill_backward(Tensor grad, {_INPUTS}, Tensor statistics, bool skip_same, SymInt? divisor,"
    " str backend) -> Tensor",
    "dino_loss.backward",
    lambda grad, student, *_: student.new_empty(student.shape),
)
