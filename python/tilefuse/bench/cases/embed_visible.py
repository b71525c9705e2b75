"""MAE's patch embedding. The weight and the bias get gradients."""

import torch
import torch.nn.functional as F
from torch import Tensor

import tilefuse
from tilefuse.bench.case import Case, Draw, Suite, Target
from tilefuse.bench.cases.vit import CHANNELS, KEPT, LENGTH, PATCH, PATCH_VALUES, PIXELS, SIDE, WIDTH, cut
from tilefuse.bench.peers import plain, pytorch


def convolve_first(images: Tensor, weight: Tensor, bias: Tensor, keep: Tensor, position: Tensor) -> Tensor:
    # Gathered in the convolution's own layout, (B, D, L), so that neither pass transposes all L tokens.
    tokens = F.conv2d(images, weight, bias, stride=PATCH).flatten(2)
    return F.embedding(keep, position) + tokens.gather(2, keep[:, None].expand(-1, WIDTH, -1)).mT


def gather_first(images: Tensor, weight: Tensor, bias: Tensor, keep: Tensor, position: Tensor) -> Tensor:
    samples = torch.arange(len(keep), device=keep.device)[:, None]
    patches = cut(images)[samples, keep // SIDE, keep % SIDE].flatten(2)
    return F.linear(patches, weight.flatten(1), bias) + F.embedding(keep, position)


def case(suite: Suite, batch: int, target: Target | None = None) -> Case:
    def arguments(draw: Draw) -> tuple[Tensor, ...]:
        images = draw.normal(batch, CHANNELS, PIXELS, PIXELS)
        weight = draw.normal(WIDTH, CHANNELS, PATCH, PATCH, scale=PATCH_VALUES**-0.5, grad=True)
        keep, _ = draw.masking(batch, SIDE)
        return images, weight, draw.normal(WIDTH, grad=True), keep, draw.normal(LENGTH, WIDTH)

    return Case(
        "embed_visible",
        f"B={batch} {CHANNELS}×{PIXELS}×{PIXELS} D={WIDTH}",
        suite,
        arguments,
        tilefuse.embed_visible,
        [*pytorch(convolve_first), plain("gather, then linear", gather_first, in_ratio=False)],
        flops=4 * batch * KEPT * PATCH_VALUES * WIDTH,
        target=target,
    )


CASES = [case("quick", 8), case("cpu", 64, Target(ratio=3)), case("cuda", 1024)]
