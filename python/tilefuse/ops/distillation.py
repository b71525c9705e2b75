"""The operators under DINO's and iBOT's losses: each sample's cross-entropies, summed over pairs of views.

With `skip_same`, the teacher's view i is not paired with the student's view i. A student's view with no pair
is not read, and its gradient is 0. The sums are (B,), or with a `divisor` their total over it, which spares a
small call two more operators each way. `statistics` holds two numbers for each row, the student's rows first;
each back end decides what they mean.

The head losses have two forms. The native back end computes the logits again going backward
(`from_features`). Triton forms the gradients in the forward pass (`weighted_from_features`).
"""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from tilefuse import backends
from tilefuse.ops import checks
from tilefuse.ops.kept_scores import worth_keeping
from tilefuse.ops.library import Kernel, constant, empty_gradients, with_backward
from tilefuse.utils.dtypes import empty_float32


def temperatures(student: float | Tensor, teacher: float | Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """Both temperatures as checked scalar tensors."""
    if backends.unobserved() and type(student) is float and type(teacher) is float:
        return _shared_temperatures(student, teacher, like.dtype)
    return _checked_temperatures(student, teacher, like)


@lru_cache(maxsize=32)  # checking them takes as long as a small call's kernel
def _shared_temperatures(student: float, teacher: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return _checked_temperatures(student, teacher, torch.empty((), dtype=dtype, device="cpu"))


def _checked_temperatures(
    student: float | Tensor, teacher: float | Tensor, like: Tensor
) -> tuple[Tensor, Tensor]:
    if isinstance(student, Tensor) and student.requires_grad:
        raise ValueError("student_temperature gets no gradient. To learn it, divide the student by it first")
    return (
        checks.temperature(student, like, "student_temperature"),
        constant(checks.temperature(teacher, like, "teacher_temperature")),
    )


def check_views(student: Tensor, teacher: Tensor) -> None:
    views = student.shape[0], teacher.shape[0]
    if views[0] * views[1] < 2:
        raise ValueError(
            f"student has {views[0]} and teacher {views[1]} views: there is no pair of different views"
        )


def check_mask(arguments: checks.Arguments, mask: Tensor | None) -> None:
    """`mask` (B, ...) marks the N patches that the other arguments hold."""
    if mask is None:
        return
    arguments.tensor("mask", mask, "B", *getattr(mask, "shape", ())[1:] or ["L"])
    checks.zeros_and_ones("mask", mask)
    message = "mask must mark as many patches as student has rows: pass the masked patches only"
    checks.require(mask.count_nonzero() == arguments.sizes["N"], ValueError, message)


def from_features(
    student: Tensor, student_weight: Tensor, teacher: Tensor, teacher_weight: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    """The sums, and the mean of the teacher's logits (K,). The arguments are those of distill_head.

    student (V, B, D) and its weight (K, D) share a dtype, as do teacher (G, B, E) and its weight (K, E).
    """
    features, (views, batch, _) = (student, student_weight, teacher, teacher_weight), student.shape
    keep = worth_keeping((views + teacher.shape[0]) * batch * student_weight.shape[0], rest[-1], *features)
    return (_from_features_keeping if keep else _from_features)(*features, *rest)[:2]


def weighted_from_features(student: Tensor, student_weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """The weighted total over `divisor`, and the mean of the teacher's logits (K,), on Triton.

    The arguments are those of distill_head_fused, up to `divisor`. `sample_weights` (B,) lie in [0, 1].
    """
    tracked = torch.is_grad_enabled()
    needs = [tracked and student.requires_grad, tracked and student_weight.requires_grad]
    return _fused(student, student_weight, *rest, needs, "triton")[:2]


def _fake(student: Tensor, teacher: Tensor, divisor: int | None, kept: int = 0) -> tuple[Tensor, Tensor]:
    views, batch, _ = student.shape
    statistics = student.new_empty(2 + kept, views + teacher.shape[0], batch, dtype=torch.float32)
    return statistics.new_empty((batch,) if divisor is None else ()), statistics


def _from_features_fake(student: Tensor, weight: Tensor, teacher: Tensor, *rest: Any, keep: bool) -> Any:
    sums, statistics = _fake(student, teacher, rest[-2], weight.shape[0] if keep else 0)
    return sums, sums.new_empty(weight.shape[0]), statistics


def _fused_fake(student: Tensor, weight: Tensor, *rest: Any) -> Any:
    (views, batch, width), needs = student.shape, rest[-2]
    return (
        empty_float32(student),
        empty_float32(student, weight.shape[0]),
        empty_float32(student, batch * views, width) if needs[0] else None,
        empty_float32(student, *weight.shape) if needs[1] else None,
    )


_TEACHING = "Tensor center, Tensor student_temperature, Tensor teacher_temperature"
_LOGITS = f"Tensor student, Tensor teacher, {_TEACHING}"
_FEATURES = f"Tensor student, Tensor student_weight, Tensor teacher, Tensor teacher_weight, {_TEACHING}"
_OPTIONS = "bool skip_same, SymInt? divisor"

_from_logits_backward = Kernel(
    f"distill_backward(Tensor grad, {_LOGITS}, Tensor statistics, {_OPTIONS}, str backend) -> Tensor",
    "dino_loss.backward",
    lambda grad, student, *_: student.new_empty(student.shape),
)
# student (V, B, K), teacher (G, B, K) and center (K,), each in a dtype of its own -> sums, statistics
from_logits = with_backward(
    f"distill({_LOGITS}, {_OPTIONS}, str backend) -> (Tensor, Tensor)",
    "dino_loss.forward",
    lambda student, teacher, *rest: _fake(student, teacher, rest[-2]),
    _from_logits_backward,
    gradients=1,
)
_from_features_backward = Kernel(
    f"distill_head_backward(Tensor grad, {_FEATURES}, Tensor statistics, {_OPTIONS}, bool[] needs,"
    " str backend) -> (Tensor?, Tensor?)",
    "dino_head_loss.backward",
    lambda grad, *arguments: empty_gradients(arguments[:2], needs=arguments[-2]),
)
_from_features, _from_features_keeping = (
    with_backward(
        f"distill_head{suffix}({_FEATURES}, {_OPTIONS}, str backend) -> (Tensor, Tensor, Tensor)",
        f"dino_head_loss.forward{suffix}",
        partial(_from_features_fake, keep=bool(suffix)),
        _from_features_backward,
        gradients=2,
        saves=slice(2, None),
    )
    for suffix in ("", "_keeping")
)
_fused_backward = Kernel(
    f"distill_head_fused_backward(Tensor grad, {_FEATURES}, Tensor? sample_weights, Tensor? grad_rows,"
    " Tensor? grad_weight, bool skip_same, SymInt divisor, bool[] foreseen, bool[] needs, str backend)"
    " -> (Tensor?, Tensor?)",
    "dino_head_loss.scale_gradients",
    lambda grad, *arguments: empty_gradients(arguments[:2], needs=arguments[-2]),
)
_fused = with_backward(
    f"distill_head_fused({_FEATURES}, Tensor? sample_weights, bool skip_same, SymInt divisor, bool[] needs,"
    " str backend) -> (Tensor, Tensor, Tensor?, Tensor?)",
    "dino_head_loss.forward_with_gradients",
    _fused_fake,
    _fused_backward,
    gradients=2,
    saves=slice(2, None),
)
# mask (B, ...) -> for each of its masked patches, 1 / (its image's count of them * divisor). Triton only.
patch_weights = Kernel(
    "patch_weights(Tensor mask, SymInt patches, SymInt divisor, str backend) -> Tensor",
    "ibot_loss.patch_weights",
    lambda mask, patches, *_: empty_float32(mask, patches),
)
