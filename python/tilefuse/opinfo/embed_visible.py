"""`embed_visible`: MAE's patch embedding. In the benchmark the weight and the bias get gradients."""

import math
from collections.abc import Sequence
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
    variant_peers,
)
from tilefuse.opinfo.shared.vit import BASE, CHANNELS, SWEEP_PATCH_SIZES, Vit, patchify, random_keep


def embed_visible_call(
    batch: int = 3,
    channels: int = 3,
    grid: tuple[int, int] = (2, 3),
    patch: int = 3,
    kept: int = 4,
    width: int = 19,
    **options: Any,
) -> Call:
    """A random call of `tilefuse.embed_visible`.

    Its tensors are `images` (B, C, H, W), `weight` (D, C, P, P), `bias` (D,), `keep` (B, K) and
    `position` (L, D).

    Args:
        batch: B.
        channels: C.
        grid: the rows and columns of patches. L is their product.
        patch: P, a patch's side in pixels.
        kept: K, the number of visible patches.
        width: D.
        **options: replace or add arguments of the op.

    Example:
        >>> from tilefuse.check import embed_visible_call
        >>> (tokens,) = embed_visible_call(batch=2, kept=4, width=8)()
        >>> tokens.shape
        torch.Size([2, 4, 8])
    """
    return Call(
        "embed_visible",
        images=torch.randn(batch, channels, grid[0] * patch, grid[1] * patch),
        weight=torch.randn(width, channels, patch, patch) / patch,
        bias=torch.randn(width),
        keep=random_keep(batch, math.prod(grid), kept),
        position=torch.randn(math.prod(grid), width),
    ).replace(**options)


# Benchmark


def convolve_first(images: Tensor, weight: Tensor, bias: Tensor, keep: Tensor, position: Tensor) -> Tensor:
    # Gathered in the convolution's own layout, (B, D, L), so that neither pass transposes all L tokens.
    tokens = F.conv2d(images, weight, bias, stride=weight.shape[2]).flatten(2)
    return F.embedding(keep, position) + tokens.gather(2, keep[:, None].expand(-1, weight.shape[0], -1)).mT


def gather_first(images: Tensor, weight: Tensor, bias: Tensor, keep: Tensor, position: Tensor) -> Tensor:
    samples = torch.arange(len(keep), device=keep.device)[:, None]
    grid = patchify(images, weight.shape[2])
    patches = grid[samples, keep // grid.shape[2], keep % grid.shape[2]].flatten(2)
    return F.linear(patches, weight.flatten(1), bias) + F.embedding(keep, position)


def case(suite: Suite, batch: int, target: Target | None = None, vit: Vit = BASE) -> Case:
    def arguments(inputs: RandomInputs) -> tuple[Tensor, ...]:
        images = inputs.normal(batch, CHANNELS, vit.pixels, vit.pixels)
        weight = inputs.normal(
            vit.width, CHANNELS, vit.patch, vit.patch, scale=vit.patch_values**-0.5, grad=True
        )
        keep, _ = inputs.masking(batch, vit.side)
        return images, weight, inputs.normal(vit.width, grad=True), keep, inputs.normal(vit.length, vit.width)

    return Case(
        "embed_visible",
        f"B={batch} {CHANNELS}×{vit.pixels}×{vit.pixels} D={vit.width}",
        suite,
        arguments,
        tilefuse.embed_visible,
        [*formula_peers(convolve_first), *variant_peers("gather, then linear", gather_first)],
        flops=4 * batch * vit.kept * vit.patch_values * vit.width,
        target=target,
    )


# Triton kernels


def launch(
    dtype: torch.dtype, patch: int = 16, needs_grad: Sequence[bool] = (False, True, True, False)
) -> None:
    length = (224 // patch) ** 2
    shapes = (1024, 3, 224, 224), (768, 3, patch, patch), (768,), (length, 768)
    _launch(dtype, shapes, (1024, length // 4), needs_grad)


def launch_one_pixel(dtype: torch.dtype) -> None:
    _launch(dtype, [(1, 1, 1, 1), (1, 1, 1, 1), (1,), (1, 1)], (1, 1), [True] * 4)


def _launch(
    dtype: torch.dtype, shapes: Sequence[Sequence[int]], keep_shape: Sequence[int], needs_grad: Sequence[bool]
) -> None:
    from tilefuse.kernels import embed_visible

    images, weight, bias, position = (empty(*shape, dtype=dtype) for shape in shapes)
    inputs = images, weight, bias, position, empty(*keep_shape, dtype=torch.int64)
    embed_visible.backward(embed_visible.forward(*inputs), *inputs, needs_grad)


INFO = OpInfo(
    name="embed_visible",
    samples={"embed_visible": embed_visible_call},
    benchmarks=[case("quick", 8), case("cpu", 64), case("cuda", 1024)],
    sweep={
        "embed_visible": lambda batch, width: case("cpu", batch, vit=Vit(5, SWEEP_PATCH_SIZES[width], width))
    },
    growth=lambda n: case("cpu", 64 * n),
    # It launches the kernels of gather_tokens, which compiles them for every dtype and architecture.
    compile_cases=[
        CompileCase("benchmark", launch, *H100_BFLOAT16),
        CompileCase("all_gradients", partial(launch, patch=14, needs_grad=[True] * 4), *H100_BFLOAT16),
        size_one_case(launch_one_pixel),
    ],
)
