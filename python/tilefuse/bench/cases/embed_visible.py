"""MAE's patch embedding. The weight and the bias get gradients."""

import torch
import torch.nn.functional as F
from torch import Tensor

import tilefuse
from tilefuse.bench.case import Case, Draw, Suite, Target
from tilefuse.bench.cases.vit import BASE, CHANNELS, Vit, cut
from tilefuse.bench.peers import plain_and_compiled, pytorch


def convolve_first(images: Tensor, weight: Tensor, bias: Tensor, keep: Tensor, position: Tensor) -> Tensor:
    # Gathered in the convolution's own layout, (B, D, L), so that neither pass transposes all L tokens.
    tokens = F.conv2d(images, weight, bias, stride=weight.shape[2]).flatten(2)
    return F.embedding(keep, position) + tokens.gather(2, keep[:, None].expand(-1, weight.shape[0], -1)).mT


def gather_first(images: Tensor, weight: Tensor, bias: Tensor, keep: Tensor, position: Tensor) -> Tensor:
    samples = torch.arange(len(keep), device=keep.device)[:, None]
    grid = cut(images, weight.shape[2])
    patches = grid[samples, keep // grid.shape[2], keep % grid.shape[2]].flatten(2)
    return F.linear(patches, weight.flatten(1), bias) + F.embedding(keep, position)


def case(suite: Suite, batch: int, target: Target | None = None, vit: Vit = BASE) -> Case:
    def arguments(draw: Draw) -> tuple[Tensor, ...]:
        images = draw.normal(batch, CHANNELS, vit.pixels, vit.pixels)
        weight = draw.normal(
            vit.width, CHANNELS, vit.patch, vit.patch, scale=vit.patch_values**-0.5, grad=True
        )
        keep, _ = draw.masking(batch, vit.side)
        return images, weight, draw.normal(vit.width, grad=True), keep, draw.normal(vit.length, vit.width)

    return Case(
        "embed_visible",
        f"B={batch} {CHANNELS}×{vit.pixels}×{vit.pixels} D={vit.width}",
        suite,
        arguments,
        tilefuse.embed_visible,
        [*pytorch(convolve_first), *plain_and_compiled("gather, then linear", gather_first)],
        flops=4 * batch * vit.kept * vit.patch_values * vit.width,
        target=target,
    )


CASES = [case("quick", 8), case("cpu", 64), case("cuda", 1024)]
