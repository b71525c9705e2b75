"""`koleo`. Its peers compute in float32, as it does: in bfloat16 they would find other neighbours."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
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
from tilefuse.opinfo.shared.flops import TOP_K_FLOPS


def koleo_call(batch: int = 35, width: int = 19, **options: Any) -> Call:
    """A random call of `tilefuse.koleo`, with `x` (B, D).

    Args:
        batch: B.
        width: D.
        **options: replace or add arguments of the op.

    Example:
        >>> from tilefuse.check import koleo_call
        >>> koleo_call(batch=6, width=4).results()["gradient of x"].shape
        torch.Size([6, 4])
    """
    return Call("koleo", x=torch.randn(batch, width)).replace(**options)


# Benchmark

EPS = 1e-8


def eager(x: Tensor) -> Tensor:
    rows = F.normalize(x.float(), eps=EPS)
    cosines = rows.detach() @ rows.detach().T
    cosines.diagonal().fill_(-2)
    nearest = cosines.max(1).indices  # argmax is slower
    return -(F.pairwise_distance(rows, rows.index_select(0, nearest), eps=EPS) + EPS).log().mean()


def lightly(x: Tensor) -> Function:
    from lightly.loss import KoLeoLoss

    loss = KoLeoLoss(eps=EPS)
    return lambda x: loss(x.float())


def case(suite: Suite, batch: int, width: int = 384) -> Case:
    return Case(
        "koleo",
        f"B={batch} D={width}",
        suite,
        lambda inputs: (inputs.normal(batch, width, grad=True),),
        tilefuse.koleo,
        [*formula_peers(eager), Peer("lightly", lightly)],
        flops=2 * batch * batch * width,
    )


# Triton kernels


def launch(dtype: torch.dtype, batch: int = 1024, width: int = 768, start: int = 0) -> None:
    from tilefuse.kernels import koleo

    x = empty(batch, width, dtype=dtype)
    total, nearest = koleo.forward(x, start, batch - start, 1e-8, True)
    koleo.backward(total, x, nearest, start, 1e-8, True)


INFO = OpInfo(
    name="koleo",
    samples={"koleo": koleo_call},
    interpreter_sizes={"koleo": {"batch": 5, "width": 7}},
    benchmarks=[
        case("quick", 256),
        case("cpu", 1024),
        case("cuda", 256),
        case("cuda", 8192),
        case("cuda", 2048, width=1024).in_float32(),
    ],
    sweep={"koleo": lambda batch, width: case("cpu", batch, width=width)},
    growth=lambda n: case("cpu", 1024 * n),
    compile_cases=[
        CompileCase("benchmark", launch, *H100_BFLOAT16),
        CompileCase(
            "each_dtype",
            launch,
            kernels=("_units_kernel", "_select_kernel", "_losses_kernel", "_backward_kernel"),
        ),
        CompileCase("tf32", launch, (torch.float32,), tf32=True, kernels=("_top_k_kernel",)),
        size_one_case(partial(launch, batch=2, width=1, start=1)),
    ],
    kernel_flops=TOP_K_FLOPS,
)
