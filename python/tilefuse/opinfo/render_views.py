"""`View.render`: SimCLR's and DINO's augmentations, with their random parameters already sampled.

It is not a top-level function, so it has no sample. tests/views checks it.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilefuse.backends.tuning.designs import forced_design
from tilefuse.opinfo.core import (
    H100_BFLOAT16,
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
from tilefuse.opinfo.core.case import DTYPES
from tilefuse.opinfo.shared.flops import num_blocks, padded
from tilefuse.ops.render_views import FIELDS
from tilefuse.reference.render_views import OPTIONAL_STEPS, Draws, render_views
from tilefuse.views import View

# Benchmark

Recipe = list[tuple[View, int]]  # each view, with the number of copies per image

_SIMCLR = View(224, jitter=0.8, brightness=0.8, contrast=0.8, saturation=0.8, hue=0.2, grey=0.2, blur=0.5)
_DINO = View(224, interpolation="bicubic", jitter=0.8, saturation=0.2, grey=0.2)
RECIPES: dict[str, Recipe] = {
    "SimCLR": [(_SIMCLR, 2)],
    "DINO": [
        # The blur and solarize probabilities are the means over the two global crops.
        (replace(_DINO, scale=(0.32, 1.0), blur=0.55, solarize=0.1), 2),
        (replace(_DINO, size=96, scale=(0.05, 0.32), blur=0.5), 8),
    ],
}


def case(suite: Suite, name: str, batch: int, side: int = 256, target: Target | None = None) -> Case:
    """The views shrink with the images' `side`."""
    recipe = [(replace(view, size=view.size * side // 256), copies) for view, copies in RECIPES[name]]
    unused_steps = [[step for step in OPTIONAL_STEPS if not getattr(view, step)] for view, _ in recipe]

    def arguments(inputs: RandomInputs) -> tuple[Any, ...]:
        shape, generator = (batch, side, side, 3), torch.Generator().manual_seed(0)
        pixels = torch.randint(
            256, shape, dtype=torch.uint8, device=inputs.device, generator=inputs.generator
        )
        pixels = pixels.permute(0, 3, 1, 2)  # channels last, as images are decoded
        return pixels, [view.draw(pixels, generator, None, copies) for view, copies in recipe], inputs.dtype

    def ours(pixels: Tensor, draws: list[Draws], dtype: torch.dtype) -> list[Tensor]:
        return [
            view.render(pixels, params, dtype=dtype) for (view, _), params in zip(recipe, draws, strict=True)
        ]

    def eager(pixels: Tensor, draws: list[Draws], dtype: torch.dtype) -> list[Tensor]:
        return [
            render_views(pixels, params, view.size, view.interpolation, view.mean, view.std, unused).to(dtype)
            for (view, _), params, unused in zip(recipe, draws, unused_steps, strict=True)
        ]

    # `traffic` counts elements of the views' dtype, and the pixels are uint8.
    itemsize = DTYPES["cuda" if suite == "cuda" else "cpu"].itemsize
    return Case(
        "render_views",
        f"{name} B={batch} {side}×{side}",
        suite,
        arguments,
        ours,
        formula_peers(eager),
        traffic=3 * batch * (side**2 // itemsize + sum(copies * view.size**2 for view, copies in recipe)),
        target=target,
    )


# Triton kernels


def launch_render(
    dtype: torch.dtype,
    batch: int = 256,
    side: int = 256,
    size: int = 224,
    bicubic: bool = False,
    float_pixels: bool = False,
    optional_steps: bool = True,
    design: str = "cache",
) -> None:
    from tilefuse.kernels import render_views

    if float_pixels:
        pixels = empty(batch, 3, side, side, dtype=dtype)
    else:
        pixels = empty(batch, side, side, 3, dtype=torch.uint8).permute(0, 3, 1, 2)
    draws = [empty(2 * batch, *columns, dtype=field_dtype) for field_dtype, columns in FIELDS]
    mean, std = [0.5] * 3, [0.2] * 3
    with forced_design(design):
        render_views.render(pixels, draws, size, bicubic, mean, std, dtype, optional_steps, optional_steps)


def launch_simclr(
    dtype: torch.dtype, batch: int = 256, side: int = 256, size: int = 224, has_sizes: bool = True
) -> None:
    from tilefuse.kernels import draw_views

    sizes = empty(batch, 2, dtype=torch.int64) if has_sizes else None
    draw_views.draw([empty(2 * batch, 36)], sizes, side, side, [0.5] * 19)
    launch_render(dtype, batch, side, size)


def launch_size_one(dtype: torch.dtype) -> None:
    launch_simclr(dtype, batch=1, side=1, size=1, has_sizes=False)
    launch_render(dtype, batch=1, side=1, size=1, float_pixels=True, design="recompute")
    launch_render(dtype, batch=1, side=1, size=1, optional_steps=False)


_TILE = 32
_DEFAULT_RADIUS = 6  # of the largest of `View`'s default sigmas


def _render_flops(
    views: Tensor, draws: Any, SIZE: int, BLURS: bool, BLOCK_ROWS: int, BLOCK_COLUMNS: int, **_: Any
) -> int:
    """Only the blur multiplies matrices. Meta tensors hold no sigmas, so there all views count as blurred."""

    def steps(radius: int, block: int) -> int:
        """Along one axis, summed over its tiles."""
        return sum(num_blocks(min(_TILE, SIZE - x) + 2 * radius, block) for x in range(0, SIZE, _TILE))

    def one_channel(radius: int) -> int:
        rows = steps(radius, BLOCK_ROWS) * BLOCK_ROWS + padded(SIZE, _TILE)
        return 2 * _TILE * BLOCK_COLUMNS * steps(radius, BLOCK_COLUMNS) * rows

    if not BLURS:
        return 0
    products = 3 * (1 if views.dtype == torch.bfloat16 else 3)  # channels × the terms of a split product
    if views.is_meta:
        return products * len(views) * one_channel(min(_DEFAULT_RADIUS, SIZE - 1))
    radii = (3 * draws.sigma[draws.sigma > 0]).ceil().clamp(max=SIZE - 1)
    return products * sum(one_channel(int(radius)) for radius in radii)


INFO = OpInfo(
    name="render_views",
    benchmarks=[
        case("quick", "SimCLR", 16, side=64),
        case("cpu", "SimCLR", 16),
        case("cuda", "SimCLR", 256, target=Target(ratio=1, eager_ratio=20)),
        case("cuda", "DINO", 64, target=Target(ratio=1, eager_ratio=20)),
    ],
    growth=lambda n: case("cpu", "SimCLR", 16 * n),
    compile_cases=[
        CompileCase("simclr", launch_simclr),
        CompileCase("dino", partial(launch_render, batch=64, size=96, bicubic=True), *H100_BFLOAT16),
        CompileCase(
            "recompute", partial(launch_render, size=100, bicubic=True, design="recompute"), *H100_BFLOAT16
        ),
        size_one_case(launch_size_one),
    ],
    kernel_flops={"render_views._render_kernel": _render_flops},
)
