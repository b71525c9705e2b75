"""iBOT's loss, as the mean over N masked patches."""

import torch
import torch.nn.functional as F
from torch import Tensor

import tilefuse
from tilefuse.bench.case import Case, Suite
from tilefuse.bench.cases.distillation import from_logits, logit_arguments
from tilefuse.bench.peers import Function, Peer, pytorch


def lightly(student: Tensor, teacher: Tensor, center: Tensor) -> Function:
    from lightly.loss import IBOTPatchLoss

    loss = IBOTPatchLoss(len(center), center_momentum=1.0).to(center)  # a centre that stays
    loss.center.value.copy_(center)
    mask = torch.ones(1, 1, len(student), dtype=torch.bool, device=student.device)
    return lambda student, teacher, center: loss(teacher, student, mask)


def case(suite: Suite, patches: int, count: int) -> Case:
    return Case(
        "ibot_loss",
        f"N={patches} K={count}",
        suite,
        lambda draw: logit_arguments(draw, (patches,), (patches,), count),
        tilefuse.ibot_loss,
        [*pytorch(from_logits(F.cross_entropy)), Peer("lightly", lightly)],
        traffic=5 * patches * count,  # each pass reads both sides' logits, and the second writes the gradient
    )


CASES = [case("quick", 128, 4096), case("cpu", 2048, 8192), case("cuda", 16384, 8192)]
