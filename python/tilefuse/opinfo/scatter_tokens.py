"""`scatter_tokens`: MAE's decoder input. In the benchmark `visible` and `mask_token` get gradients."""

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
    OpInfo,
    RandomInputs,
    Suite,
    Target,
    empty,
    formula_peers,
    size_one_case,
)
from tilefuse.opinfo.shared.vit import DECODER, Vit, flat_indices, random_keep


def scatter_tokens_call(
    batch: int = 3, length: int = 11, kept: int = 5, width: int = 19, **options: Any
) -> Call:
    """A random call of `tilefuse.scatter_tokens`.

    Its tensors are `visible` (B, K, D), `keep` (B, K), `mask_token` (D,) and `position` (L, D).

    Args:
        batch: B.
        length: L, the number of tokens.
        kept: K, the number of visible tokens.
        width: D.
        **options: replace or add arguments of the op.

    Example:
        >>> from tilefuse.check import scatter_tokens_call
        >>> (tokens,) = scatter_tokens_call(batch=2, length=10, kept=4, width=8)()
        >>> tokens.shape
        torch.Size([2, 10, 8])
    """
    return Call(
        "scatter_tokens",
        visible=torch.randn(batch, kept, width),
        keep=random_keep(batch, length, kept),
        mask_token=torch.randn(width),
        length=length,
        position=torch.randn(length, width),
    ).replace(**options)


# Benchmark


def eager(visible: Tensor, keep: Tensor, mask_token: Tensor, length: int, position: Tensor) -> Tensor:
    # index_add_, because index_copy_'s backward pass clones the whole gradient to zero those rows.
    tokens = (mask_token + position).repeat(len(keep), 1)
    tokens.index_add_(0, flat_indices(keep, length), (visible - mask_token).flatten(0, 1))
    return tokens.unflatten(0, (-1, length))


def case(suite: Suite, batch: int, target: Target | None = None, vit: Vit = DECODER) -> Case:
    def arguments(inputs: RandomInputs) -> tuple[Any, ...]:
        keep, _ = inputs.masking(batch, vit.side)
        visible = inputs.normal(batch, vit.kept, vit.width, grad=True)
        mask_token = inputs.normal(vit.width, grad=True)
        return visible, keep, mask_token, vit.length, inputs.normal(vit.length, vit.width)

    return Case(
        "scatter_tokens",
        f"B={batch} L={vit.length} K={vit.kept} D={vit.width}",
        suite,
        arguments,
        tilefuse.scatter_tokens,
        formula_peers(eager),
        # Forward reads K rows and writes L. Backward reads L and writes K.
        traffic=2 * batch * (vit.kept + vit.length) * vit.width,
        target=target,
    )


# Triton kernels


def launch(
    dtype: torch.dtype,
    parameter_dtype: torch.dtype | None = None,
    batch: int = 4096,
    length: int = 196,
    kept: int = 49,
    width: int = 512,
) -> None:
    from tilefuse.kernels import scatter_tokens

    visible, keep = empty(batch, kept, width, dtype=dtype), empty(batch, kept, dtype=torch.int64)
    position = empty(length, width, dtype=parameter_dtype or dtype)
    tokens = scatter_tokens.forward(visible, keep, empty(width, dtype=position.dtype), length, position)
    scatter_tokens.backward(tokens, keep, dtype, position.dtype, parameter_dtype)


INFO = OpInfo(
    name="scatter_tokens",
    samples={"scatter_tokens": scatter_tokens_call},
    benchmarks=[case("quick", 32), case("cpu", 128), case("cuda", 4096, Target(ceiling_share=0.8))],
    sweep={"scatter_tokens": lambda batch, width: case("cpu", batch, vit=Vit(5, width=width))},
    growth=lambda n: case("cpu", 128 * n),
    compile_cases=[
        CompileCase("benchmark", launch),
        CompileCase("learnable_position", partial(launch, parameter_dtype=torch.float32), *H100_BFLOAT16),
        size_one_case(partial(launch, parameter_dtype=torch.float32, batch=1, length=1, kept=1, width=1)),
    ],
)
