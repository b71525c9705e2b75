"""`siglip_loss` on normalised features, as open_clip calls it. The features, scale and bias get gradients."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilefuse
from tilefuse.opinfo.core import (
    H100_BFLOAT16,
    H100_FLOAT32,
    MIB,
    Call,
    Case,
    CompileCase,
    Function,
    OpInfo,
    Peer,
    RandomInputs,
    Suite,
    Target,
    empty,
    formula_peers,
    size_one_case,
)
from tilefuse.opinfo.shared.contrastive import correlated_views
from tilefuse.opinfo.shared.flops import SOFTMAX_FLOPS


def siglip_loss_call(batch: int = 35, width: int = 19, **options: Any) -> Call:
    """A random call of `tilefuse.siglip_loss`, with correlated `a` and `b`, each (B, D).

    Args:
        batch: B.
        width: D.
        **options: replace or add arguments of the op.

    Example:
        >>> from tilefuse.check import siglip_loss_call
        >>> list(siglip_loss_call().differentiable())
        ['a', 'b', 'scale', 'bias']
    """
    a, b = correlated_views(batch, width)
    return Call("siglip_loss", a=a, b=b, scale=torch.tensor(5.0), bias=torch.tensor(-2.0)).replace(**options)


# Benchmark


def ours(a: Tensor, b: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return tilefuse.siglip_loss(a, b, scale=scale, bias=bias, normalize=False)


def eager(a: Tensor, b: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    # softplus(-z) = softplus(z) - z, so the diagonal needs no matrix of signs.
    a = scale * a
    total = F.softplus(torch.addmm(bias.to(a.dtype), a, b.T)).sum(dtype=torch.float32)
    return (total - (a * b).sum(dtype=torch.float32)) / len(a) - bias


def open_clip(*_: Tensor) -> Function:
    from open_clip.loss import SigLipLoss  # type: ignore[import-untyped]

    return SigLipLoss()


def case(
    suite: Suite, batch: int, target: Target | None = None, *, width: int = 128, no_peers: bool = False
) -> Case:
    def arguments(inputs: RandomInputs) -> tuple[Tensor, ...]:
        features = (F.normalize(inputs.normal(batch, width)).requires_grad_() for _ in range(2))
        scalars = (torch.full((), x, device=inputs.device, requires_grad=True) for x in (10.0, -10.0))
        return *features, *scalars  # the paper's initial scale and bias

    peers = [] if no_peers else [*formula_peers(eager), Peer("open_clip", open_clip)]
    name = f"B={batch} D={width}"
    return Case("siglip_loss", name, suite, arguments, ours, peers, flops=6 * batch**2 * width, target=target)


# Triton kernels


def launch(dtype: torch.dtype, batch: int = 32768, width: int = 768, weighted: bool = False) -> None:
    from tilefuse.kernels import siglip_loss

    a, weights = empty(batch, width, dtype=dtype), empty(batch) if weighted else None
    _, by_row, *sums = siglip_loss.forward(a, a, empty(), empty(), weights, 0, True, "mean", [True, True])
    assert by_row is not None
    siglip_loss.backward(empty(), a, a, empty(), by_row, sums[0], sums[1], True, True, [True] * 4)


TILES = ("_tile_kernel",)

INFO = OpInfo(
    name="siglip_loss",
    samples={
        "siglip_loss": siglip_loss_call,
        "siglip_loss-rows": partial(siglip_loss_call, reduction="none", normalize=False),
    },
    interpreter_sizes={"siglip_loss-rows": None},
    benchmarks=[
        case("quick", 512),
        case("cpu", 4096, Target(ratio=1.8)),
        case("cpu", 4096, Target(ratio=1), width=768),
        case("cpu", 65536, Target(peak_bytes=400 * MIB), no_peers=True),  # a peer's logits would take 16 GiB
        case("cuda", 1024, width=768),
        case("cuda", 8192),
        case("cuda", 32768, width=768),
        case("cuda", 4096, width=768).in_float32(),
        case("cuda", 4096, width=768).in_tf32(),
    ],
    sweep={"siglip_loss": lambda batch, width: case("cpu", batch, width=width)},
    growth=lambda n: case("cpu", 1024 * n),
    compile_cases=[
        CompileCase("benchmark", launch, kernels=TILES),
        CompileCase("weighted", partial(launch, weighted=True), *H100_BFLOAT16),
        CompileCase("tf32", launch, *H100_FLOAT32, tf32=True, kernels=TILES),
        size_one_case(partial(launch, batch=1, width=1)),
    ],
    kernel_flops=SOFTMAX_FLOPS,
)
