"""`nt_xent`: SimCLR's loss."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilefuse
from tilefuse.backends.tuning.designs import forced_design
from tilefuse.opinfo.core import (
    H100_BFLOAT16,
    MIB,
    Call,
    Case,
    CompileCase,
    Function,
    OpInfo,
    Peer,
    Suite,
    Target,
    eager_peer,
    empty,
    formula_peers,
    size_one_case,
)
from tilefuse.opinfo.shared.contrastive import correlated_views
from tilefuse.opinfo.shared.flops import SOFTMAX_FLOPS


def nt_xent_call(batch: int = 35, width: int = 19, interleaved: bool = False, **options: Any) -> Call:
    """A random call of `tilefuse.nt_xent`, with two correlated views `a` and `b`, each (B, D).

    Args:
        batch: B.
        width: D.
        interleaved: passes both views as one (2B, D) tensor `a`, with each pair in adjacent rows.
        **options: replace or add arguments of the op.

    Example:
        >>> from tilefuse.check import nt_xent_call
        >>> (losses,) = nt_xent_call(batch=4, reduction="none")()
        >>> losses.shape
        torch.Size([8])
    """
    a, b = correlated_views(batch, width)
    views = {"a": torch.stack([a, b], dim=1).flatten(0, 1)} if interleaved else {"a": a, "b": b}
    return Call("nt_xent", **views, temperature=torch.tensor(0.2)).replace(**options)


# Benchmark

TEMPERATURE = 0.5


def eager(a: Tensor, b: Tensor) -> Tensor:
    rows = F.normalize(torch.cat([a, b]))
    logits = (rows / TEMPERATURE) @ rows.T
    # Detached, or autograd would copy the matrix to zero a gradient that is already zero.
    logits.detach().fill_diagonal_(-torch.inf)
    return F.cross_entropy(logits, torch.arange(len(rows), device=a.device).roll(len(a)))


def to_compile(a: Tensor, b: Tensor) -> Tensor:
    a, b = F.normalize(a), F.normalize(b)
    rows = torch.cat([a, b])
    diagonal = torch.eye(len(rows), dtype=torch.bool, device=a.device)
    logits = ((rows @ rows.T).float() / TEMPERATURE).masked_fill(diagonal, -torch.inf)
    return logits.logsumexp(1).mean() - (a * b).float().sum(1).mean() / TEMPERATURE


def unshifted(a: Tensor, b: Tensor) -> Tensor:
    """Skips subtracting the row max. Cosines are bounded, so exp overflows only below temperature 0.012."""
    a, b = F.normalize(a), F.normalize(b)
    rows = torch.cat([a, b])
    logits = (rows / TEMPERATURE) @ rows.T
    logits.detach().fill_diagonal_(-torch.inf)
    return logits.exp_().sum(1).float().log().mean() - (a * b).float().sum(1).mean() / TEMPERATURE


def lightly(a: Tensor, b: Tensor) -> Function:
    from lightly.loss import NTXentLoss

    return NTXentLoss(TEMPERATURE)


def case(
    suite: Suite, batch: int, target: Target | None = None, *, no_peers: bool = False, width: int = 128
) -> Case:
    peers = [
        *formula_peers(eager, to_compile),
        eager_peer("unshifted exp", unshifted),
        Peer("lightly", lightly),
    ]
    return Case(
        "nt_xent",
        f"B={batch} D={width}",
        suite,
        lambda inputs: (inputs.normal(batch, width, grad=True), inputs.normal(batch, width, grad=True)),
        partial(tilefuse.nt_xent, temperature=TEMPERATURE),
        [] if no_peers else peers,
        flops=4 * (2 * batch) ** 2 * width,
        target=target,
    )


# Triton kernels


def launch(
    dtype: torch.dtype, pairs: int = 8192, width: int = 128, design: str = "registers", temperature: Any = 0.5
) -> None:
    from tilefuse.kernels import nt_xent

    a, keep_scores = empty(pairs, width, dtype=dtype), design.startswith("kept")
    with forced_design(design):
        outputs = nt_xent.forward(a, a, temperature, "mean", keep_scores)
        loss, saved = outputs[0], outputs[1:]
        nt_xent.backward(loss, a, a, temperature, *saved, "mean", keep_scores, [True, True, False])


REGISTER_KERNELS = "_forward_kernel", "_backward_kernel"


INFO = OpInfo(
    name="nt_xent",
    samples={
        "nt_xent": nt_xent_call,
        "nt_xent-interleaved": partial(nt_xent_call, interleaved=True, reduction="none"),
    },
    benchmarks=[
        case("quick", 512),
        case("cpu", 256),
        case("cpu", 1024),
        case("cpu", 4096),
        case("cpu", 32768, Target(peak_bytes=300 * MIB), no_peers=True),  # a peer's logits would take 16 GiB
        case("cuda", 256),
        case("cuda", 1024),
        case("cuda", 4096),
        case("cuda", 8192, Target(ratio=3)),
        case("cuda", 32768),
        case("cuda", 262144, Target(peak_bytes=2048 * MIB), no_peers=True),  # and here 512 GiB
        case("cuda", 2048, width=256),
        case("cuda", 4096, width=512),
        case("cuda", 4096, width=1024),
        case("cuda", 256).in_float32(),
        case("cuda", 4096).in_float32(),
        case("cuda", 2048, width=1024).in_float32(),
        case("cuda", 1024).in_tf32(),
        case("cuda", 8192).in_tf32(),
        case("cuda", 4096, width=512).in_tf32(),
    ],
    sweep={"nt_xent": lambda batch, width: case("cpu", batch, width=width)},
    growth=lambda n: case("cpu", 1024 * n),
    compile_cases=[
        CompileCase("benchmark", launch, (torch.bfloat16, torch.float16)),
        CompileCase("tf32", launch, (torch.float32,), tf32=True),
        CompileCase(
            "256", partial(launch, width=256), (torch.bfloat16,), ("sm_89", "sm_90"), kernels=REGISTER_KERNELS
        ),
        CompileCase(
            "widest", partial(launch, width=2048, design="slabs", temperature=empty()), *H100_BFLOAT16
        ),
        CompileCase("small", partial(launch, pairs=256, width=512, design="kept_registers"), *H100_BFLOAT16),
        size_one_case(partial(launch, pairs=1, width=1)),
    ],
    kernel_flops=SOFTMAX_FLOPS,
)
