from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks, distillation_checks
from tilefuse.ops.dino_loss import dino_loss
from tilefuse.ops.kept_scores import worth_keeping
from tilefuse.ops.library import Kernel, detached, empty_gradients
from tilefuse.ops.prototypes import prototype_logits, unit_prototypes, worth_scaling_logits
from tilefuse.reference.dino_loss import mean_over_pairs, pair_count
from tilefuse.reference.distillation import mean_logits
from tilefuse.utils.distributed import ddp_mean, global_mean
from tilefuse.utils.dtypes import empty_float32, matmul_operands


def dino_head_loss(
    student: Tensor,
    teacher: Tensor,
    student_weight: Tensor,
    teacher_weight: Tensor,
    center: Tensor,
    *,
    student_temperature: float | Tensor = 0.1,
    teacher_temperature: float | Tensor = 0.04,
    normalize_prototypes: bool = False,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> tuple[Tensor, Tensor]:
    """DINO's loss fused with the prototype layer, without storing the logits or their gradient.

    This is `dino_loss(student @ student_weight.T, teacher @ teacher_weight.T, center)`. The features are
    not normalised, and there is no bias. Only `student` and `student_weight` get gradients. The backward pass
    may read `teacher`, `teacher_weight` and `center` again: update them afterwards, or out of place.

    On the CPU the backward pass recomputes the logits. They are kept instead, with the same results, if
    D >= 64 and they take at most 4 MiB or number at most a quarter of the inputs' elements, though never
    under `torch.compile`. From D = 512, that pass holds the logits' gradient for at most D prototypes at a
    time. On a GPU the forward pass computes the gradients and keeps them, and works within `memory_budget`.

    Paper: Caron et al., 2021, "Emerging Properties in Self-Supervised Vision Transformers".

    Args:
        student: (V, B, D), the features that enter the prototype layer.
        teacher: (G, B, E). E need not equal D.
        student_weight: (K, D), the student's prototypes, in the dtype of `student`.
        teacher_weight: (K, E), the teacher's prototypes, in the dtype of `teacher`.
        center: (K,), in any floating-point dtype.
        student_temperature: as in `dino_loss`.
        teacher_temperature: as in `dino_loss`.
        normalize_prototypes: whether to L2-normalise the rows of both weights first, as DINO's head does.
            It takes fewer passes than `F.normalize`, and holds a normalised copy of each weight. In float32
            on the CPU, with at most twice as many rows as their width, it holds the logits instead.
        group: as in `dino_loss`.

    Returns:
        The loss, and `teacher_mean` (K,) for updating the centre: the mean of the teacher's logits, over
        all ranks with `group`, and with no gradient. Both are float32 (float64 for float64 inputs).

    Example:
        >>> import torch, tilefuse
        >>> student, teacher = torch.randn(6, 4, 16), torch.randn(2, 4, 16)
        >>> weight, center = torch.randn(100, 16) / 16, torch.zeros(100)
        >>> loss, teacher_mean = tilefuse.dino_head_loss(student, teacher, weight, weight, center)
        >>> torch.allclose(loss, tilefuse.dino_loss(student @ weight.T, teacher @ weight.T, center))
        True
        >>> teacher_mean.shape
        torch.Size([100])
    """
    arguments = checks.Arguments()
    arguments.floats("student", student, "V", "B", "D")
    arguments.floats("teacher", teacher, "G", "B", "E")
    arguments.floats("student_weight", student_weight, "K", "D")
    arguments.floats("teacher_weight", teacher_weight, "K", "E")
    arguments.floats("center", center, "K")
    distillation_checks.check_views(student, teacher)
    temperatures = distillation_checks.temperatures(student_temperature, teacher_temperature, student)
    student, student_weight = matmul_operands(student=student, student_weight=student_weight)
    teacher, teacher_weight = matmul_operands(
        teacher=detached(teacher), teacher_weight=detached(teacher_weight)
    )

    backend = backends.choose("dino_head_loss", student, teacher, center)
    if backend == "reference":
        return reference.dino_head_loss(
            student,
            teacher,
            student_weight,
            teacher_weight,
            center,
            student_temperature=temperatures[0],
            teacher_temperature=temperatures[1],
            normalize_prototypes=normalize_prototypes,
            group=group,
        )
    if normalize_prototypes:
        if worth_scaling_logits(student, student_weight) and worth_scaling_logits(teacher, teacher_weight):
            teacher_logits = prototype_logits(teacher, teacher_weight)
            loss = dino_loss(
                prototype_logits(student, student_weight),
                teacher_logits,
                center,
                student_temperature=temperatures[0],
                teacher_temperature=temperatures[1],
                group=group,
            )
            return loss, global_mean(mean_logits(teacher_logits), teacher.shape[:2].numel(), group)
        student_weight, teacher_weight = unit_prototypes(student_weight), unit_prototypes(teacher_weight)
    teacher_views, batch, _ = teacher.shape
    terms = batch * pair_count(student.shape[0], teacher_views)
    tensors = student, student_weight, teacher, teacher_weight, detached(center), *temperatures
    if backend == "triton":
        divisor = terms if group is None else 1
        loss, teacher_mean = weighted_from_features(*tensors, None, True, divisor)
        if group is not None:
            loss = ddp_mean(loss, terms, group)
    else:
        loss, teacher_mean = from_features(*tensors, True, terms if group is None else None, backend)
        if group is not None:
            loss = mean_over_pairs(loss, student.shape[0], teacher_views, group)
    return loss, global_mean(teacher_mean, teacher_views * batch, group)


def from_features(
    student: Tensor, student_weight: Tensor, teacher: Tensor, teacher_weight: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    """Runs `_HeadLoss`, with its arguments after `keep`. Returns its first two outputs."""
    features, (views, batch, _) = (student, student_weight, teacher, teacher_weight), student.shape
    keep = worth_keeping((views + teacher.shape[0]) * batch * student_weight.shape[0], rest[-1], *features)
    return (_forward_keeping if keep else _forward)(*features, *rest)[:2]


def weighted_from_features(student: Tensor, student_weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """Runs `_FusedHeadLoss`, with its arguments up to `divisor`. Returns its first two outputs."""
    grad_enabled = torch.is_grad_enabled()
    needs = [grad_enabled and student.requires_grad, grad_enabled and student_weight.requires_grad]
    return _fused_forward(student, student_weight, *rest, needs, "triton")[:2]


class _HeadLoss(torch.autograd.Function):
    """The native design: the backward pass recomputes the logits, unless `keep` stored them in `statistics`.

    `sums`, `skip_same` and `divisor` are as in `dino_loss._DinoLoss`. `ibot_head_loss` passes one view.
    """

    @staticmethod
    def forward(
        ctx: Any,
        keep: bool,
        student: Tensor,
        student_weight: Tensor,
        teacher: Tensor,
        teacher_weight: Tensor,
        center: Tensor,
        student_temperature: Tensor,
        teacher_temperature: Tensor,
        skip_same: bool,
        divisor: int | None,
        backend: str,
    ) -> Any:
        features = student, student_weight, teacher, teacher_weight
        inputs = *features, center, student_temperature, teacher_temperature
        kernel = _forward_keeping if keep else _forward
        sums, teacher_mean, statistics = kernel.run(*inputs, skip_same, divisor, backend)
        ctx.save_for_backward(*inputs, statistics)
        ctx.options, ctx.backend = (skip_same, divisor), backend
        ctx.mark_non_differentiable(teacher_mean, statistics)
        ctx.set_materialize_grads(False)
        return sums, teacher_mean, statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> Any:
        if grad is None:
            return (None,) * 11
        needs = ctx.needs_input_grad[1:3]  # student, student_weight
        return None, *_backward(grad, *ctx.saved_tensors, *ctx.options, needs, ctx.backend), *(None,) * 8


class _FusedHeadLoss(torch.autograd.Function):
    """The Triton design: the forward pass computes the gradients, and the backward pass scales them.

    The loss is `(sums * sample_weights).sum() / divisor`, for `sample_weights` (B,) in [0, 1]. `precompute`
    says which of the gradients of `student` and `student_weight` to compute.
    """

    @staticmethod
    def forward(
        ctx: Any,
        student: Tensor,
        student_weight: Tensor,
        teacher: Tensor,
        teacher_weight: Tensor,
        center: Tensor,
        student_temperature: Tensor,
        teacher_temperature: Tensor,
        sample_weights: Tensor | None,
        skip_same: bool,
        divisor: int,
        precompute: list[bool],
        backend: str,
    ) -> Any:
        features = student, student_weight, teacher, teacher_weight
        inputs = *features, center, student_temperature, teacher_temperature
        loss, teacher_mean, grad_rows, grad_weight = _fused_forward.run(
            *inputs, sample_weights, skip_same, divisor, precompute, backend
        )
        ctx.save_for_backward(*inputs, sample_weights, grad_rows, grad_weight)
        ctx.options, ctx.backend = (skip_same, divisor, precompute), backend
        ctx.mark_non_differentiable(*[x for x in (teacher_mean, grad_rows, grad_weight) if x is not None])
        ctx.set_materialize_grads(False)
        return loss, teacher_mean, grad_rows, grad_weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> Any:
        if grad is None:
            return (None,) * 12
        needs = ctx.needs_input_grad[:2]  # student, student_weight
        return *_fused_backward(grad, *ctx.saved_tensors, *ctx.options, needs, ctx.backend), *(None,) * 10


def _fake(keep: bool, student: Tensor, weight: Tensor, teacher: Tensor, *rest: Any) -> Any:
    (views, batch, _), prototypes, divisor = student.shape, weight.shape[0], rest[-2]
    # Per row, the student's rows first: two softmax statistics, then with `keep` its K logits.
    statistics = empty_float32(student, 2 + prototypes if keep else 2, views + teacher.shape[0], batch)
    sums = statistics.new_empty((batch,) if divisor is None else ())
    return sums, sums.new_empty(prototypes), statistics


def _fused_fake(student: Tensor, weight: Tensor, *rest: Any) -> Any:
    (views, batch, width), needs = student.shape, rest[-2]
    return (
        empty_float32(student),
        empty_float32(student, weight.shape[0]),
        empty_float32(student, batch * views, width) if needs[0] else None,
        empty_float32(student, *weight.shape) if needs[1] else None,
    )


_INPUTS = (
    "Tensor student, Tensor student_weight, Tensor teacher, Tensor teacher_weight, Tensor center,"
    " Tensor student_temperature, Tensor teacher_temperature"
)
_SIGNATURE = f"({_INPUTS}, bool skip_same, SymInt? divisor, str backend) -> (Tensor, Tensor, Tensor)"
_forward = Kernel(
    f"distill_head{_SIGNATURE}",
    "dino_head_loss.forward",
    partial(_fake, False),
    partial(_HeadLoss.apply, False),
)
_forward_keeping = Kernel(
    f"distill_head_keeping{_SIGNATURE}",
    "dino_head_loss.forward_keeping",
    partial(_fake, True),
    partial(_HeadLoss.apply, True),
)
_backward = Kernel(
    f"distill_head_backward(Tensor grad, {_INPUTS}, Tensor statistics, bool skip_same, SymInt? divisor,"
    " bool[] needs, str backend) -> (Tensor?, Tensor?)",
    "dino_head_loss.backward",
    lambda grad, *arguments: empty_gradients(arguments[:2], needs=arguments[-2]),
)
_fused_forward = Kernel(
    f"distill_head_fused({_INPUTS}, Tensor? sample_weights, bool skip_same, SymInt divisor, bool[] needs,"
    " str backend) -> (Tensor, Tensor, Tensor?, Tensor?)",
    "dino_head_loss.forward_with_gradients",
    _fused_fake,
    _FusedHeadLoss.apply,
)
_fused_backward = Kernel(
    f"distill_head_fused_backward(Tensor grad, {_INPUTS}, Tensor? sample_weights, Tensor? grad_rows,"
    " Tensor? grad_weight, bool skip_same, SymInt divisor, bool[] precomputed, bool[] needs, str backend)"
    " -> (Tensor?, Tensor?)",
    "dino_head_loss.scale_gradients",
    lambda grad, *arguments: empty_gradients(arguments[:2], needs=arguments[-2]),
)
