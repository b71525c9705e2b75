"""`ibot_loss`, as the mean over N masked patches. It launches the kernels of `dino_loss`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilefuse
from tilefuse.opinfo.core import Call, Case, Function, OpInfo, Peer, Suite, formula_peers
from tilefuse.opinfo.shared.distillation import (
    center_and_temperatures,
    from_logits,
    logit_arguments,
    random_cosines,
    random_patch_mask,
)


def ibot_loss_call(batch: int = 11, prototypes: int = 67, **options: Any) -> Call:
    """A random call of `tilefuse.ibot_loss`.

    Its tensors are `student` and `teacher` (N, K), `center` (K,), and a `mask` of three images.

    Args:
        batch: N, the number of masked patches.
        prototypes: K.
        **options: replace or add arguments of the op.

    Example:
        >>> from tilefuse.check import ibot_loss_call
        >>> int(ibot_loss_call(batch=7).arguments["mask"].sum())
        7
    """
    logits = {"student": random_cosines(batch, prototypes), "teacher": random_cosines(batch, prototypes)}
    return Call(
        "ibot_loss", **logits, **center_and_temperatures(prototypes), mask=random_patch_mask(batch)
    ).replace(**options)


# Benchmark


def lightly(student: Tensor, teacher: Tensor, center: Tensor) -> Function:
    from lightly.loss import IBOTPatchLoss

    loss = IBOTPatchLoss(len(center), center_momentum=1.0).to(center)  # a fixed centre
    loss.center.value.copy_(center)
    mask = torch.ones(1, 1, len(student), dtype=torch.bool, device=student.device)
    return lambda student, teacher, center: loss(teacher, student, mask)


def case(suite: Suite, patches: int, prototypes: int) -> Case:
    return Case(
        "ibot_loss",
        f"N={patches} K={prototypes}",
        suite,
        lambda inputs: logit_arguments(inputs, (patches,), (patches,), prototypes),
        tilefuse.ibot_loss,
        [*formula_peers(from_logits(F.cross_entropy)), Peer("lightly", lightly)],
        # Each pass reads both networks' logits, and the second writes the gradient.
        traffic=5 * patches * prototypes,
    )


INFO = OpInfo(
    name="ibot_loss",
    samples={"ibot_loss": ibot_loss_call},
    differentiable=("student",),
    interpreter_sizes={"ibot_loss": None},
    benchmarks=[case("quick", 128, 4096), case("cpu", 2048, 8192), case("cuda", 16384, 8192)],
    sweep={"ibot_loss": lambda batch, width: case("cpu", batch, width)},
    growth=lambda n: case("cpu", 2048 * n, 8192),
)
