"""`sinkhorn` and `sinkhorn_center`. The peers skip subtracting the max, so large logits overflow them."""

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
    empty,
    formula_peers,
    size_one_case,
)
from tilefuse.opinfo.shared.distillation import random_cosines


def sinkhorn_call(batch: int = 21, prototypes: int = 67, op: str = "sinkhorn", **options: Any) -> Call:
    """A random call of `tilefuse.sinkhorn`, with `logits` (B, K).

    Args:
        batch: B.
        prototypes: K.
        op: "sinkhorn" or "sinkhorn_center".
        **options: replace or add arguments of the op.

    Example:
        >>> from tilefuse.check import sinkhorn_call
        >>> (assignments,) = sinkhorn_call(batch=3)()
        >>> [round(total, 3) for total in assignments.sum(1).tolist()]
        [1.0, 1.0, 1.0]
    """
    return Call(op, logits=random_cosines(batch, prototypes), temperature=torch.tensor(0.1)).replace(
        **options
    )


# Benchmark

TEMPERATURE = 0.05  # our defaults, and lightly's
ITERATIONS = 3


def eager(logits: Tensor) -> Tensor:
    # Only the rows' and columns' factors change, so an iteration reads the matrix and writes nothing.
    weights = (logits.float() / TEMPERATURE).exp_()
    rows = weights.new_ones(len(weights))
    for _ in range(ITERATIONS):
        columns = (rows @ weights).reciprocal()
        rows = (weights @ columns).reciprocal()
    return weights.mul_(columns).mul_(rows[:, None])


def lightly(logits: Tensor) -> Function:
    from lightly.loss.swav_loss import sinkhorn

    return lambda logits: sinkhorn(logits.float())


def case(suite: Suite, batch: int, prototypes: int) -> Case:
    return Case(
        "sinkhorn",
        f"B={batch} K={prototypes}",
        suite,
        lambda inputs: (inputs.normal(batch, prototypes, scale=0.1),),
        tilefuse.sinkhorn,
        [*formula_peers(eager), Peer("lightly", lightly)],
        traffic=(ITERATIONS + 2) * batch * prototypes,  # a read per iteration, then a read and a write
    )


# Triton kernels


def launch(dtype: torch.dtype, batch: int = 256, prototypes: int = 65536) -> None:
    from tilefuse.kernels import sinkhorn

    logits, temperature = empty(batch, prototypes, dtype=dtype), empty()
    sinkhorn.balance(logits, 0.05, 3)
    sinkhorn.center(logits, temperature, 3)


INFO = OpInfo(
    name="sinkhorn",
    samples={"sinkhorn": sinkhorn_call, "sinkhorn_center": partial(sinkhorn_call, op="sinkhorn_center")},
    differentiable=(),
    interpreter_sizes={"sinkhorn": {"batch": 3, "prototypes": 9, "iterations": 2}, "sinkhorn_center": None},
    benchmarks=[case("quick", 128, 3000), case("cpu", 256, 65536), case("cuda", 2048, 65536)],
    sweep={"sinkhorn": lambda batch, width: case("cpu", batch, width)},
    growth=lambda n: case("cpu", 256 * n, 65536),
    compile_cases=[
        CompileCase("benchmark", launch, *H100_BFLOAT16),
        CompileCase(
            "each_dtype",
            launch,
            kernels=("_sums_kernel", "_merge_sums_kernel", "_logsumexp_kernel", "_assign_kernel"),
        ),
        size_one_case(partial(launch, batch=1, prototypes=1)),
    ],
)
