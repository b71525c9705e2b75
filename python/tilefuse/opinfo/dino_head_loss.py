"""`dino_head_loss`. Its peers are a linear layer followed by the peers of `dino_loss`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

import tilefuse
from tilefuse.backends.tuning.designs import forced_design
from tilefuse.opinfo.core import (
    H100_BFLOAT16,
    MIB,
    Call,
    Case,
    CompileCase,
    OpInfo,
    Suite,
    Target,
    empty,
    formula_peers,
    size_one_case,
)
from tilefuse.opinfo.dino_loss import eager, to_compile
from tilefuse.opinfo.shared.distillation import (
    TEACHER_VIEWS,
    VIEWS,
    WIDTH,
    center_and_temperatures,
    from_features,
    head_arguments,
    head_flops,
    random_prototypes,
)
from tilefuse.opinfo.shared.flops import HEAD_FLOPS


def dino_head_loss_call(
    batch: int = 5,
    prototypes: int = 67,
    views: int = 3,
    teacher_views: int = 2,
    width: int = 19,
    teacher_width: int = 11,
    **options: Any,
) -> Call:
    """A random call of `tilefuse.dino_head_loss`.

    Its tensors are `student` (V, B, D), `teacher` (G, B, E), `student_weight` (K, D), `teacher_weight` (K, E)
    and `center` (K,).

    Args:
        batch: B.
        prototypes: K.
        views: V, the student's crops.
        teacher_views: G, the teacher's crops.
        width: D, of the student's features.
        teacher_width: E, of the teacher's features.
        **options: replace or add arguments of the op.

    Example:
        >>> from tilefuse.check import dino_head_loss_call
        >>> loss, mean_logits = dino_head_loss_call(prototypes=50)()
        >>> loss.shape, mean_logits.shape
        (torch.Size([]), torch.Size([50]))
    """
    return Call(
        "dino_head_loss",
        student=torch.randn(views, batch, width),
        teacher=torch.randn(teacher_views, batch, teacher_width),
        **random_prototypes(prototypes, width, teacher_width),
        **center_and_temperatures(prototypes),
    ).replace(**options)


# Benchmark


def case(suite: Suite, batch: int, prototypes: int, target: Target | None = None, width: int = WIDTH) -> Case:
    return Case(
        "dino_head_loss",
        f"V={VIEWS} G={TEACHER_VIEWS} B={batch} K={prototypes} D={width}",
        suite,
        lambda inputs: head_arguments(inputs, (VIEWS, batch), (TEACHER_VIEWS, batch), prototypes, width),
        tilefuse.dino_head_loss,
        formula_peers(from_features(eager), from_features(to_compile)),
        flops=head_flops(suite, VIEWS * batch, TEACHER_VIEWS * batch, prototypes, width),
        target=target,
    )


# Triton kernels


def launch(
    dtype: torch.dtype,
    views: tuple[int, int] = (10, 2),
    batch: int = 64,
    width: int = 256,
    temperature: Any = 0.1,
    design: str = "recomputed",
    needs_grad: Sequence[bool] = (True, True),
) -> None:
    """`views` is the student's and the teacher's. With (1, 1) these are the launches of ibot_head_loss."""
    from tilefuse.kernels import dino_head_loss

    student, teacher = (empty(num_views, batch, width, dtype=dtype) for num_views in views)
    weight, ibot = empty(65536 if width > 1 else 1, width, dtype=dtype), views == (1, 1)
    center, row_weights = empty(len(weight)), empty(batch) if ibot else None
    tensors = student, weight, teacher, weight, center, temperature, temperature, row_weights
    options = not ibot, batch, needs_grad
    with forced_design(design):
        loss, _, grad_student, grad_weight = dino_head_loss.forward_with_gradients(*tensors, *options)
    dino_head_loss.scale_gradients(loss, *tensors, grad_student, grad_weight, *options, needs_grad)


launch_ibot = partial(launch, views=(1, 1), batch=1001, width=384, temperature=empty())
LOGIT_KERNELS = "_statistics_kernel", "_loss_kernel"


INFO = OpInfo(
    name="dino_head_loss",
    samples={"dino_head_loss": dino_head_loss_call},
    differentiable=("student", "student_weight"),
    interpreter_sizes={"dino_head_loss": {"batch": 2, "prototypes": 9, "width": 7, "teacher_width": 5}},
    benchmarks=[
        case("quick", 8, 4096),
        case("cpu", 64, 65536, Target(ratio=1, scratch_bytes=64 * MIB)),
        case("cuda", 64, 65536),
        case("cuda", 256, 65536),
        case("cuda", 64, 65536).in_float32(),
        case("cuda", 256, 65536, width=384).in_tf32(),
    ],
    sweep={"dino_head_loss": lambda batch, width: case("cpu", batch, 256, width=width)},
    growth=lambda n: case("cpu", 64 * n, 65536),
    # float32 without TF32 always takes the "stored" design.
    compile_cases=[
        CompileCase(
            "benchmark", launch, kernels=(*LOGIT_KERNELS, "_merge_kernel", "_finish_kernel", "_copy_kernel")
        ),
        CompileCase("tf32", launch, (torch.float32,), ("sm_89", "sm_90"), tf32=True, kernels=LOGIT_KERNELS),
        CompileCase("ibot", launch_ibot, *H100_BFLOAT16, kernels=LOGIT_KERNELS),
        CompileCase("stored", partial(launch, design="stored"), *H100_BFLOAT16, kernels=LOGIT_KERNELS),
        CompileCase(
            "no_gradients",
            partial(launch_ibot, needs_grad=(False, False)),
            *H100_BFLOAT16,
            frontend_only=True,
        ),
        size_one_case(partial(launch, batch=1, temperature=empty()), "one_sample"),
        size_one_case(partial(launch, views=(1, 1), batch=1, width=1)),
    ],
    kernel_flops=HEAD_FLOPS,
)
