from functools import partial

import torch.nn.functional as F
from torch import Tensor

import tilefuse
from tilefuse.bench.case import Case, Draw, Suite, Target
from tilefuse.bench.cases.vit import BASE, CHANNELS, Vit, cut
from tilefuse.bench.peers import pytorch


def eager(prediction: Tensor, images: Tensor, mask: Tensor, patch: int, hidden_count: int) -> Tensor:
    (_, length, values), side = prediction.shape, images.shape[3] // patch
    hidden = mask.flatten().nonzero_static(size=hidden_count).squeeze(1)  # nonzero would wait for a GPU
    patches = cut(images, patch).movedim(3, -1)[hidden // length, hidden // side % side, hidden % side]
    # layer_norm standardises in one kernel. Its variance is biased, which eps and the weight make good.
    bessel = (values - 1) / values
    weight = patches.new_full((values,), bessel**0.5)
    target = F.layer_norm(patches.flatten(1), (values,), weight, eps=1e-6 * bessel)
    return F.mse_loss(prediction.flatten(0, 1).index_select(0, hidden), target)


def to_compile(prediction: Tensor, images: Tensor, mask: Tensor, patch: int) -> Tensor:
    # Standardised in the images' own layout, whose rows the compiler vectorises, and only then permuted.
    patches, within = cut(images, patch).float(), (3, 4, 5)
    centred = patches - patches.mean(within, keepdim=True)
    variance = centred.square().sum(within, keepdim=True) / (prediction.shape[2] - 1)
    target = (centred * (variance + 1e-6).rsqrt()).movedim(3, -1)
    errors = (prediction.view(target.shape) - target).square().mean(within).flatten(1)
    return (errors * mask).sum() / mask.sum()


def case(suite: Suite, batch: int, target: Target | None = None, vit: Vit = BASE) -> Case:
    def arguments(draw: Draw) -> tuple[Tensor, ...]:
        prediction = draw.normal(batch, vit.length, vit.patch_values, grad=True)
        return (
            prediction,
            draw.normal(batch, CHANNELS, vit.pixels, vit.pixels),
            draw.masking(batch, vit.side)[1],
        )

    hidden_count = batch * (vit.length - vit.kept)
    return Case(
        "masked_mse",
        f"B={batch} {CHANNELS}×{vit.pixels}×{vit.pixels} norm_pix",
        suite,
        arguments,
        partial(tilefuse.masked_mse, patch_size=vit.patch, norm_pix=True),
        pytorch(
            partial(eager, patch=vit.patch, hidden_count=hidden_count), partial(to_compile, patch=vit.patch)
        ),
        # Each pass reads the hidden patches of both inputs, and the second writes the whole gradient.
        traffic=batch * (4 * (vit.length - vit.kept) + vit.length) * vit.patch_values,
        target=target,
    )


CASES = [
    case("quick", 16),
    case("cpu", 128),
    case("cuda", 2048, Target(ceiling_share=0.8)),
]
