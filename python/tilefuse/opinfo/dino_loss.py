"""`dino_loss`. The benchmark has two global and eight local crops."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import tilefuse
from tilefuse.opinfo.core import (
    H100_BFLOAT16,
    Call,
    Case,
    CompileCase,
    Function,
    OpInfo,
    Peer,
    Suite,
    Target,
    empty,
    formula_peers,
    size_one_case,
)
from tilefuse.opinfo.shared.distillation import (
    PAIRS,
    TEACHER_VIEWS,
    VIEWS,
    center_and_temperatures,
    from_logits,
    logit_arguments,
    random_cosines,
)


def dino_loss_call(
    batch: int = 5, prototypes: int = 67, views: int = 3, teacher_views: int = 2, **options: Any
) -> Call:
    """A random call of `tilefuse.dino_loss`, with `student` (V, B, K), `teacher` (G, B, K), `center` (K,).

    Args:
        batch: B.
        prototypes: K.
        views: V, the student's crops.
        teacher_views: G, the teacher's crops.
        **options: replace or add arguments of the op.

    Example:
        >>> from tilefuse.check import dino_loss_call
        >>> list(dino_loss_call().results())
        ['output 0', 'gradient of student']
    """
    return Call(
        "dino_loss",
        student=random_cosines(views, batch, prototypes),
        teacher=random_cosines(teacher_views, batch, prototypes),
        **center_and_temperatures(prototypes),
    ).replace(**options)


# Benchmark


def eager(logits: Tensor, targets: Tensor) -> Tensor:
    # One fused softmax per network and one batched matmul for all pairs: no elementwise product is stored.
    pairs = (targets.transpose(0, 1) @ logits.log_softmax(-1).permute(1, 2, 0)).mean(0)
    return (pairs.trace() - pairs.sum()) / PAIRS


def to_compile(logits: Tensor, targets: Tensor) -> Tensor:
    # Only sums, which the compiler fuses: all pairs of views, minus each view paired with itself.
    log_probs = logits.log_softmax(-1)
    same_view = (targets * log_probs[:TEACHER_VIEWS]).sum(-1).sum(0)
    return (same_view - (targets.sum(0) * log_probs).sum(-1).sum(0)).mean() / PAIRS


def lightly(student: Tensor, teacher: Tensor, center: Tensor) -> Function:
    from lightly.loss import DINOLoss

    loss = DINOLoss(len(center), center_momentum=1.0).to(center)  # a fixed centre, so all steps agree
    loss.center.copy_(center)
    return lambda student, teacher, center: loss(list(teacher), list(student))


def case(suite: Suite, batch: int, prototypes: int, target: Target | None = None) -> Case:
    return Case(
        "dino_loss",
        f"V={VIEWS} G={TEACHER_VIEWS} B={batch} K={prototypes}",
        suite,
        lambda inputs: logit_arguments(inputs, (VIEWS, batch), (TEACHER_VIEWS, batch), prototypes),
        tilefuse.dino_loss,
        [*formula_peers(from_logits(eager), from_logits(to_compile)), Peer("lightly", lightly)],
        # Each pass reads both networks' logits, and the second writes the gradient.
        traffic=(3 * VIEWS + 2 * TEACHER_VIEWS) * batch * prototypes,
        target=target,
    )


# Triton kernels


def launch(
    dtype: torch.dtype,
    views: tuple[int, int] = (10, 2),
    batch: int = 32,
    prototypes: int = 65536,
    temperature: Any = 0.1,
) -> None:
    """`views` is the student's and the teacher's. With (1, 1) these are the launches of ibot_loss."""
    from tilefuse.kernels import dino_loss, ibot_loss

    student, teacher = (empty(num_views, batch, prototypes, dtype=dtype) for num_views in views)
    arguments, ibot = (student, teacher, empty(prototypes), temperature, temperature), views == (1, 1)
    options = not ibot, None if ibot else batch
    sums, statistics = dino_loss.forward(*arguments, *options)
    dino_loss.backward(sums, *arguments, statistics, *options)
    ibot_loss.patch_weights(empty(batch, batch, dtype=torch.bool), batch, batch)


launch_ibot = partial(launch, views=(1, 1), batch=16384, prototypes=8192, temperature=empty())


INFO = OpInfo(
    name="dino_loss",
    samples={"dino_loss": dino_loss_call},
    differentiable=("student",),
    interpreter_sizes={"dino_loss": {"batch": 2, "prototypes": 9}},
    benchmarks=[case("quick", 8, 8192), case("cpu", 32, 65536), case("cuda", 256, 65536)],
    sweep={"dino_loss": lambda batch, width: case("cpu", batch, width)},
    growth=lambda n: case("cpu", 32 * n, 65536),
    compile_cases=[
        CompileCase("benchmark", launch),
        CompileCase("ibot", launch_ibot, *H100_BFLOAT16),
        size_one_case(partial(launch, views=(1, 1), batch=1, prototypes=1)),
    ],
)
