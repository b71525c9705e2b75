"""DINO's loss on two global and eight local crops."""

from torch import Tensor

import tilefuse
from tilefuse.bench.case import Case, Suite, Target
from tilefuse.bench.cases.distillation import PAIRS, TEACHER_VIEWS, VIEWS, from_logits, logit_arguments
from tilefuse.bench.peers import Function, Peer, pytorch


def eager(logits: Tensor, targets: Tensor) -> Tensor:
    # One fused softmax a side, and one batched product for all pairs, which stores no elementwise products.
    pairs = (targets.transpose(0, 1) @ logits.log_softmax(-1).permute(1, 2, 0)).mean(0)
    return (pairs.trace() - pairs.sum()) / PAIRS


def to_compile(logits: Tensor, targets: Tensor) -> Tensor:
    # Sums alone, which the compiler fuses: every pair, less those of a view with itself.
    logs = logits.log_softmax(-1)
    own = (targets * logs[:TEACHER_VIEWS]).sum(-1).sum(0)
    return (own - (targets.sum(0) * logs).sum(-1).sum(0)).mean() / PAIRS


def lightly(student: Tensor, teacher: Tensor, center: Tensor) -> Function:
    from lightly.loss import DINOLoss

    loss = DINOLoss(len(center), center_momentum=1.0).to(center)  # a centre that stays, so that steps agree
    loss.center.copy_(center)
    return lambda student, teacher, center: loss(list(teacher), list(student))


def case(suite: Suite, batch: int, count: int, target: Target | None = None) -> Case:
    return Case(
        "dino_loss",
        f"V={VIEWS} G={TEACHER_VIEWS} B={batch} K={count}",
        suite,
        lambda draw: logit_arguments(draw, (VIEWS, batch), (TEACHER_VIEWS, batch), count),
        tilefuse.dino_loss,
        [*pytorch(from_logits(eager), from_logits(to_compile)), Peer("lightly", lightly)],
        # Each pass reads both sides' logits, and the second writes the gradient.
        traffic=(3 * VIEWS + 2 * TEACHER_VIEWS) * batch * count,
        target=target,
    )


CASES = [case("quick", 8, 8192), case("cpu", 32, 65536), case("cuda", 256, 65536)]
