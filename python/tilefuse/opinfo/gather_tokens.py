"""`gather_tokens`: MAE's encoder input. In the benchmark only the tokens get a gradient."""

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
    OpInfo,
    RandomInputs,
    Suite,
    Target,
    empty,
    formula_peers,
    size_one_case,
)
from tilefuse.opinfo.shared.vit import BASE, Vit, flat_indices, random_keep


def gather_tokens_call(
    batch: int = 3, length: int = 11, kept: int = 5, width: int = 19, **options: Any
) -> Call:
    """A random call of `tilefuse.gather_tokens`, with `tokens` (B, L, D), `keep` (B, K), `position` (L, D).

    Args:
        batch: B.
        length: L, the number of tokens.
        kept: K, the number of visible tokens.
        width: D.
        **options: replace or add arguments of the op.

    Example:
        >>> from tilefuse.check import gather_tokens_call
        >>> (visible,) = gather_tokens_call(batch=2, length=10, kept=4, width=8)()
        >>> visible.shape
        torch.Size([2, 4, 8])
    """
    tokens, position = torch.randn(batch, length, width), torch.randn(length, width)
    return Call(
        "gather_tokens", tokens=tokens, keep=random_keep(batch, length, kept), position=position
    ).replace(**options)


# Benchmark


def eager(tokens: Tensor, keep: Tensor, position: Tensor) -> Tensor:
    visible = tokens.flatten(0, 1).index_select(0, flat_indices(keep, tokens.shape[1]))
    return visible.add_(F.embedding(keep.flatten(), position)).unflatten(0, keep.shape)


def case(suite: Suite, batch: int, target: Target | None = None, vit: Vit = BASE) -> Case:
    def arguments(inputs: RandomInputs) -> tuple[Tensor, ...]:
        keep, _ = inputs.masking(batch, vit.side)
        return (
            inputs.normal(batch, vit.length, vit.width, grad=True),
            keep,
            inputs.normal(vit.length, vit.width),
        )

    return Case(
        "gather_tokens",
        f"B={batch} L={vit.length} K={vit.kept} D={vit.width}",
        suite,
        arguments,
        tilefuse.gather_tokens,
        formula_peers(eager),
        # Forward reads and writes K rows. Backward reads K and writes L.
        traffic=batch * (3 * vit.kept + vit.length) * vit.width,
        target=target,
    )


# Triton kernels


def launch(
    dtype: torch.dtype,
    position_dtype: torch.dtype | None = None,
    batch: int = 4096,
    length: int = 196,
    kept: int = 49,
    width: int = 768,
) -> None:
    from tilefuse.kernels import gather_tokens

    tokens, keep = empty(batch, length, width, dtype=dtype), empty(batch, kept, dtype=torch.int64)
    visible = gather_tokens.forward(tokens, keep, empty(length, width, dtype=position_dtype or dtype))
    gather_tokens.backward(visible, keep, length, dtype, position_dtype)


INFO = OpInfo(
    name="gather_tokens",
    samples={"gather_tokens": gather_tokens_call},
    benchmarks=[
        case("quick", 32),
        case("cpu", 128),
        case("cuda", 4096, Target(ceiling_share=0.8)),
    ],
    sweep={"gather_tokens": lambda batch, width: case("cpu", batch, vit=Vit(5, width=width))},
    growth=lambda n: case("cpu", 128 * n),
    compile_cases=[
        CompileCase("benchmark", launch),
        CompileCase("learnable_position", partial(launch, position_dtype=torch.float32), *H100_BFLOAT16),
        size_one_case(partial(launch, position_dtype=torch.float32, batch=1, length=1, kept=1, width=1)),
    ],
)
