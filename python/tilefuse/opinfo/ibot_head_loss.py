"""`ibot_head_loss`. It launches the kernels of `dino_head_loss`.

Its peers are a linear layer followed by the peers of `ibot_loss`.
"""

from typing import Any

import torch
import torch.nn.functional as F

import tilefuse
from tilefuse.opinfo.core import Call, Case, OpInfo, Suite, formula_peers
from tilefuse.opinfo.shared.distillation import (
    WIDTH,
    center_and_temperatures,
    from_features,
    head_arguments,
    head_flops,
    random_patch_mask,
    random_prototypes,
)
from tilefuse.opinfo.shared.flops import HEAD_FLOPS


def ibot_head_loss_call(
    batch: int = 11, prototypes: int = 67, width: int = 19, teacher_width: int = 11, **options: Any
) -> Call:
    """A random call of `tilefuse.ibot_head_loss`.

    Its tensors are `student` (N, D), `teacher` (N, E), `student_weight` (K, D), `teacher_weight` (K, E),
    `center` (K,), and a `mask` of three images.

    Args:
        batch: N, the number of masked patches.
        prototypes: K.
        width: D, of the student's features.
        teacher_width: E, of the teacher's features.
        **options: replace or add arguments of the op.

    Example:
        >>> from tilefuse.check import ibot_head_loss_call
        >>> list(ibot_head_loss_call().differentiable())
        ['student', 'student_weight']
    """
    return Call(
        "ibot_head_loss",
        student=torch.randn(batch, width),
        teacher=torch.randn(batch, teacher_width),
        **random_prototypes(prototypes, width, teacher_width),
        **center_and_temperatures(prototypes),
        mask=random_patch_mask(batch),
    ).replace(**options)


# Benchmark


def case(suite: Suite, patches: int, prototypes: int, width: int = WIDTH) -> Case:
    return Case(
        "ibot_head_loss",
        f"N={patches} K={prototypes} D={width}",
        suite,
        lambda inputs: head_arguments(inputs, (patches,), (patches,), prototypes, width),
        tilefuse.ibot_head_loss,
        formula_peers(from_features(F.cross_entropy)),
        flops=head_flops(suite, patches, patches, prototypes, width),
    )


INFO = OpInfo(
    name="ibot_head_loss",
    samples={"ibot_head_loss": ibot_head_loss_call},
    differentiable=("student", "student_weight"),
    interpreter_sizes={"ibot_head_loss": None},
    benchmarks=[
        case("quick", 128, 2048),
        case("cpu", 2048, 8192),
        case("cuda", 16384, 8192),
        case("cuda", 4096, 65536, width=384),
        case("cuda", 4096, 8192).in_float32(),
    ],
    sweep={"ibot_head_loss": lambda batch, width: case("cpu", batch, 256, width=width)},
    growth=lambda n: case("cpu", 2048 * n, 8192),
    kernel_flops=HEAD_FLOPS,
)
