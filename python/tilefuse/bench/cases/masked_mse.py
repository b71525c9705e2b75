from functools import partial

import torch.nn.functional as F
from torch import Tensor

import tilefuse
from tilefuse.bench.case import Case, Draw, Suite, Target
from tilefuse.bench.cases.vit import CHANNELS, KEPT, LENGTH, PATCH, PATCH_VALUES, PIXELS, SIDE, cut
from tilefuse.bench.peers import pytorch


def eager(prediction: Tensor, images: Tensor, mask: Tensor) -> Tensor:
    hidden = mask.flatten().nonzero().squeeze(1)
    patches = cut(images).movedim(3, -1)[hidden // LENGTH, hidden // SIDE % SIDE, hidden % SIDE].flatten(1)
    # layer_norm standardises in one kernel. Its variance is biased, which eps and the weight make good.
    bessel = (PATCH_VALUES - 1) / PATCH_VALUES
    weight = patches.new_full((PATCH_VALUES,), bessel**0.5)
    target = F.layer_norm(patches, (PATCH_VALUES,), weight, eps=1e-6 * bessel)
    return F.mse_loss(prediction.flatten(0, 1).index_select(0, hidden), target)


def to_compile(prediction: Tensor, images: Tensor, mask: Tensor) -> Tensor:
    # Standardised in the images' own layout, whose rows the compiler vectorises, and only then permuted.
    patches, within = cut(images).float(), (3, 4, 5)
    centred = patches - patches.mean(within, keepdim=True)
    variance = centred.square().sum(within, keepdim=True) / (PATCH_VALUES - 1)
    target = (centred * (variance + 1e-6).rsqrt()).movedim(3, -1)
    errors = (prediction.view(target.shape) - target).square().mean(within).flatten(1)
    return (errors * mask).sum() / mask.sum()


def case(suite: Suite, batch: int, target: Target | None = None) -> Case:
    def arguments(draw: Draw) -> tuple[Tensor, ...]:
        prediction = draw.normal(batch, LENGTH, PATCH_VALUES, grad=True)
        return prediction, draw.normal(batch, CHANNELS, PIXELS, PIXELS), draw.masking(batch, SIDE)[1]

    return Case(
        "masked_mse",
        f"B={batch} {CHANNELS}×{PIXELS}×{PIXELS} norm_pix",
        suite,
        arguments,
        partial(tilefuse.masked_mse, patch_size=PATCH, norm_pix=True),
        pytorch(eager, to_compile),
        # Each pass reads the hidden patches of both inputs, and the second writes the whole gradient.
        traffic=batch * (4 * (LENGTH - KEPT) + LENGTH) * PATCH_VALUES,
        target=target,
    )


CASES = [
    case("quick", 16),
    case("cpu", 128, Target(ratio=5)),
    case("cuda", 2048, Target(ceiling_share=0.8)),
]
