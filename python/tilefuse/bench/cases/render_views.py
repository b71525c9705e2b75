"""SimCLR's and DINO's views, from settings that are already drawn, in the dtype of a training step."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tilefuse.bench.case import DTYPES, Case, Draw, Suite, Target
from tilefuse.bench.peers import pytorch
from tilefuse.reference.render_views import OPTIONAL_STEPS, Draws, render_views
from tilefuse.views import View

Recipe = list[tuple[View, int]]  # each size of view, with its copies of an image

_SIMCLR = View(224, jitter=0.8, brightness=0.8, contrast=0.8, saturation=0.8, hue=0.2, grey=0.2, blur=0.5)
_DINO = View(224, interpolation="bicubic", jitter=0.8, saturation=0.2, grey=0.2)
RECIPES: dict[str, Recipe] = {
    "SimCLR": [(_SIMCLR, 2)],
    "DINO": [
        (replace(_DINO, scale=(0.32, 1.0), blur=0.55, solarize=0.1), 2),  # the two global crops' mean chances
        (replace(_DINO, size=96, scale=(0.05, 0.32), blur=0.5), 8),
    ],
}


def case(suite: Suite, name: str, batch: int, side: int = 256, target: Target | None = None) -> Case:
    """The views shrink with the images' `side`."""
    recipe = [(replace(view, size=view.size * side // 256), copies) for view, copies in RECIPES[name]]
    steps = [[step for step in OPTIONAL_STEPS if not getattr(view, step)] for view, _ in recipe]

    def arguments(draw: Draw) -> tuple[Any, ...]:
        shape, generator = (batch, side, side, 3), torch.Generator().manual_seed(0)
        pixels = torch.randint(256, shape, dtype=torch.uint8, device=draw.device, generator=draw.generator)
        pixels = pixels.permute(0, 3, 1, 2)  # channels last, as images are decoded
        return pixels, [view.draw(pixels, generator, None, copies) for view, copies in recipe], draw.dtype

    def ours(pixels: Tensor, draws: list[Draws], dtype: torch.dtype) -> list[Tensor]:
        return [view.render(pixels, own, dtype=dtype) for (view, _), own in zip(recipe, draws, strict=True)]

    def eager(pixels: Tensor, draws: list[Draws], dtype: torch.dtype) -> list[Tensor]:
        return [
            render_views(pixels, own, view.size, view.interpolation, view.mean, view.std, unused).to(dtype)
            for (view, _), own, unused in zip(recipe, draws, steps, strict=True)
        ]

    itemsize = DTYPES[
        "cuda" if suite == "cuda" else "cpu"
    ].itemsize  # that many bytes of pixels are one number
    return Case(
        "render_views",
        f"{name} B={batch} {side}×{side}",
        suite,
        arguments,
        ours,
        pytorch(eager),
        traffic=3 * batch * (side**2 // itemsize + sum(copies * view.size**2 for view, copies in recipe)),
        target=target,
    )


CASES = [
    case("quick", "SimCLR", 16, side=64),
    case("cpu", "SimCLR", 16),
    case("cuda", "SimCLR", 256, target=Target(ratio=1, eager_ratio=20)),
    case("cuda", "DINO", 64, target=Target(ratio=1, eager_ratio=20)),
]
